package kubeconfig

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Policy lists what a kubeconfig may do beyond carrying credentials. The zero
// Policy allows nothing. File paths and auth-provider are always refused.
type Policy struct {
	// AllowExec lists the exec plugins that may run, each spelled exactly as
	// the kubeconfig's command. Whoever can write the Secret chooses the
	// plugin's arguments and environment, and the server that gets its token,
	// so allow only what is safe in their hands. PATH and the dynamic linker's
	// variables cannot be set.
	AllowExec []string
	// AllowInsecure permits insecure-skip-tls-verify, a user with no
	// credentials, and http:// servers. As with kubectl, no credential is sent
	// to an http:// server.
	AllowInsecure bool
}

func (p Policy) check(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) error {
	for _, file := range []struct{ field, path, instead string }{
		{"certificate-authority", cluster.CertificateAuthority, "certificate-authority-data"},
		{"client-certificate", user.ClientCertificate, "client-certificate-data"},
		{"client-key", user.ClientKey, "client-key-data"},
		{"tokenFile", user.TokenFile, "token"},
	} {
		if file.path != "" {
			return fmt.Errorf("%s names a local file, which is not allowed; embed the content as %s", file.field, file.instead)
		}
	}
	switch {
	case user.AuthProvider != nil:
		return errors.New("auth-provider is not allowed; use a token or a client certificate")
	case cluster.InsecureSkipTLSVerify && !p.AllowInsecure:
		return errors.New("insecure-skip-tls-verify is not allowed; give certificate-authority-data instead, or set Policy.AllowInsecure")
	case user.Exec != nil:
		return p.checkExec(user.Exec)
	default:
		return nil
	}
}

func (p Policy) checkExec(exec *clientcmdapi.ExecConfig) error {
	if exec.Command == "" || !slices.Contains(p.AllowExec, exec.Command) {
		// What follows a space may be arguments, and those may be secret.
		command, _, _ := strings.Cut(exec.Command, " ")
		return fmt.Errorf("the exec command %.128q is not allowed; use a token or a client certificate, or add it to Policy.AllowExec", command)
	}
	if exec.APIVersion == "" {
		return errors.New("exec has no apiVersion; set it to client.authentication.k8s.io/v1")
	}
	if exec.InteractiveMode == clientcmdapi.AlwaysExecInteractiveMode {
		return errors.New("exec asks for a terminal, and there is none; set interactiveMode to Never")
	}
	for _, env := range exec.Env {
		name := strings.ToUpper(env.Name)
		if name == "" || strings.Contains(name, "=") {
			return errors.New("exec has a malformed env entry; give each a name and a value")
		}
		if name == "PATH" || strings.HasPrefix(name, "LD_") || strings.HasPrefix(name, "DYLD_") {
			return fmt.Errorf("exec sets %.64q, which could run other code than the allowed command; remove it from env", env.Name)
		}
	}
	return nil
}
