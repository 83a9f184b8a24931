package kubeconfig

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// readContext returns the cluster and the user of the context in use.
func readContext(text string) (*clientcmdapi.Cluster, *clientcmdapi.AuthInfo, error) {
	conflicts, err := checkYAML(text)
	if err != nil {
		return nil, nil, err
	}
	config, err := parseKubeconfig(text)
	if err != nil {
		return nil, nil, err
	}
	name, context, err := selectContext(config)
	if err != nil {
		return nil, nil, err
	}
	cluster, user := config.Clusters[context.Cluster], config.AuthInfos[context.AuthInfo]
	inUse := []entry{{&contextPart, name}, {&clusterPart, context.Cluster}, {&userPart, context.AuthInfo}}
	if user != nil && user.Exec != nil {
		inUse = append(inUse, entry{&pluginInputPart, context.Cluster})
	}
	if err := conflicts.check(inUse); err != nil {
		return nil, nil, err
	}
	switch {
	case cluster == nil:
		return nil, nil, fmt.Errorf("context %.128q names the cluster %.128q, which is not defined; add it under clusters", name, context.Cluster)
	case user == nil && context.AuthInfo != "":
		return nil, nil, fmt.Errorf("context %.128q names the user %.128q, who is not defined; add it under users", name, context.AuthInfo)
	case user == nil:
		user = &clientcmdapi.AuthInfo{}
	}
	return cluster, user, nil
}

// selectContext follows client-go in taking a missing name for the name "".
func selectContext(config *clientcmdapi.Config) (string, *clientcmdapi.Context, error) {
	name := config.CurrentContext
	if context := config.Contexts[name]; context != nil {
		return name, context, nil
	}
	names := slices.Sorted(maps.Keys(config.Contexts))
	names = names[:min(len(names), 8)]
	switch {
	case name == "" && len(names) == 1:
		return names[0], config.Contexts[names[0]], nil
	case name == "" && config.Clusters[""] != nil:
		return "", &clientcmdapi.Context{}, nil
	case len(names) == 0:
		return "", nil, errors.New("it has no context; store a complete kubeconfig, with a cluster, a user and a context")
	case name == "":
		return "", nil, fmt.Errorf("it has several contexts and no current-context; set that to one of %.128q", names)
	default:
		return "", nil, fmt.Errorf("current-context %.128q is not defined; set it to one of %.128q", name, names)
	}
}
