package kubeconfig

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/internal/task"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file loads API credentials from a rest.Config. The config comes from the operator and not from a Secret, so it
// may name files and programs. Its files are read here, and the credentials hold their content. That way a file that
// goes bad cannot break the credentials in use.

const restConfigOrigin = "the RESTConfig"

var restConfigNames = fieldNames{server: "Host", ca: "the CA", cert: "the client certificate", key: "the client key", token: "the bearer token"}

// trustedSettings are the settings that only a rest.Config can have.
type trustedSettings struct {
	// Direct is set if the config's Proxy has chosen to use no proxy, whatever the environment says.
	Direct       bool
	NextProtos   []string `json:",omitempty"`
	AuthProvider *clientcmdapi.AuthProviderConfig
	// Dial and WrapTransport are the addresses of the functions' code, which is all of a function that can be compared.
	Dial, WrapTransport uintptr
}

func (t *trustedSettings) applyTo(config *rest.Config) {
	config.NextProtos, config.AuthProvider = slices.Clone(t.NextProtos), t.AuthProvider.DeepCopy()
	if t.Direct {
		config.Proxy = http.ProxyURL(nil)
	}
}

// hooks are the parts of a rest.Config that are code.
type hooks struct {
	dial      task.DialFunc
	wrap      func(http.RoundTripper) http.RoundTripper
	persister rest.AuthProviderConfigPersister
}

func (h *hooks) applyTo(config *rest.Config) {
	config.Dial, config.WrapTransport, config.AuthConfigPersister = h.dial, h.wrap, h.persister
}

func (l *load) restConfigAPI(previous *API) (*API, error) {
	config, err := withFilesRead(l.RESTConfig, previous == nil)
	var s *settings
	if err == nil {
		s, err = restConfigSettings(config, l.Policy)
	}
	var api *API
	if err == nil {
		api, err = s.api(restConfigOrigin, previous)
	}
	if err != nil {
		reason := remoteerr.CredentialsInvalid
		if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
			reason = remoteerr.CredentialsMissing
		}
		return nil, l.fail(reason, fmt.Errorf("%s: %w", restConfigOrigin, err))
	}
	// Two closures with the same code count as equal, but the older one may hold what no longer works.
	api.takeHooks(&hooks{dial: config.Dial, wrap: config.WrapTransport, persister: config.AuthConfigPersister})
	return api, nil
}

// withFilesRead returns a shallow copy of config that holds the content of its files. As in client-go, a certificate's
// data comes before its file, and a token's file before the token. The token stands in for a file that cannot be read
// only on the first load: later it is likely to be older than the one in use.
func withFilesRead(config *rest.Config, first bool) (*rest.Config, error) {
	config = new(*config)
	for _, file := range []struct {
		field, path string
		data        *[]byte
	}{{"CAFile", config.CAFile, &config.CAData}, {"CertFile", config.CertFile, &config.CertData}, {"KeyFile", config.KeyFile, &config.KeyData}} {
		if file.path == "" || len(*file.data) > 0 {
			continue
		}
		data, err := readFile(file.path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.field, err)
		}
		*file.data = data
	}
	if config.BearerTokenFile != "" {
		switch token, err := readFile(config.BearerTokenFile); {
		case err == nil:
			config.BearerToken = decodeText(token)
		case !first || config.BearerToken == "":
			return nil, fmt.Errorf("BearerTokenFile: %w", err)
		}
	}
	return config, nil
}

// readFile returns a file's content, which is not blank.
func readFile(path string) ([]byte, error) {
	// Opening a pipe could block for ever, and a pipe cannot be read twice.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path) //nolint:gosec // The config is trusted.
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, maxValue+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) > maxValue:
		return nil, fmt.Errorf("%s is over the limit of 1 MiB", path)
	case decodeText(data) == "":
		return nil, fmt.Errorf("%s is empty", path)
	default:
		return data, nil
	}
}

// restConfigSettings returns the settings of a config whose files have been read. They share nothing with config. A
// config needs no credentials, because its WrapTransport or its Dial may supply them.
func restConfigSettings(config *rest.Config, policy Policy) (*settings, error) {
	if err := checkRESTConfig(config, policy); err != nil {
		return nil, err
	}
	s := &settings{names: restConfigNames, DisableCompression: config.DisableCompression, Trusted: &trustedSettings{
		NextProtos: slices.Clone(config.NextProtos), AuthProvider: config.AuthProvider.DeepCopy(),
		Dial: reflect.ValueOf(config.Dial).Pointer(), WrapTransport: reflect.ValueOf(config.WrapTransport).Pointer(),
	}}
	cluster, user := kubeconfigEntries(config)
	if err := s.setAddress(cluster); err != nil {
		return nil, err
	}
	if strings.HasPrefix(s.Server, "http://") && !policy.AllowInsecure {
		return nil, errors.New("an http:// Host is not allowed; use https://, or set Policy.AllowInsecure")
	}
	if err := s.setProxy(config.Proxy); err != nil {
		return nil, err
	}
	if err := s.setTrust(cluster); err != nil {
		return nil, err
	}
	if err := s.setCertificate(user); err != nil {
		return nil, err
	}
	return s, s.setUser(cluster, user)
}

func checkRESTConfig(config *rest.Config, policy Policy) error {
	as := config.Impersonate
	switch {
	case config.Transport != nil:
		return errors.New("it has a Transport, which cannot carry a tunnel; use Dial or WrapTransport instead")
	case strings.TrimSpace(config.Host) == "":
		return errors.New("it has no Host; set that to https://host:port")
	case config.Insecure && !policy.AllowInsecure:
		return errors.New("it has Insecure set, which is not allowed; give a CA instead, or set Policy.AllowInsecure")
	case config.Insecure && len(config.CAData) > 0:
		return errors.New("it has both Insecure and a CA; remove one")
	case as.UserName == "" && len(as.UID)+len(as.Groups)+len(as.Extra) > 0:
		return errors.New("its Impersonate has no UserName; set that, or remove the rest")
	case config.ExecProvider == nil:
		return nil
	case config.AuthProvider != nil:
		return errors.New("it has both an ExecProvider and an AuthProvider; remove one")
	case config.ExecProvider.Command == "":
		return errors.New("its ExecProvider has no Command")
	case config.ExecProvider.InteractiveMode == clientcmdapi.AlwaysExecInteractiveMode:
		return errors.New("its ExecProvider asks for a terminal, and there is none; set InteractiveMode to Never")
	case !pluginPolicyAllows(config.ExecProvider):
		return errors.New("its ExecProvider's PluginPolicy does not allow the Command")
	default:
		return nil
	}
}

// pluginPolicyAllows applies client-go's policy for plugins, which client-go itself cannot do: the pool runs them.
func pluginPolicyAllows(plugin *clientcmdapi.ExecConfig) bool {
	resolve := func(command string) string {
		if path, err := exec.LookPath(command); err == nil {
			command = path
		}
		return filepath.Clean(command)
	}
	switch policy := plugin.PluginPolicy; policy.PolicyType {
	case "", clientcmdapi.PluginPolicyAllowAll:
		return len(policy.Allowlist) == 0
	case clientcmdapi.PluginPolicyAllowlist:
		return slices.ContainsFunc(policy.Allowlist, func(e clientcmdapi.AllowlistEntry) bool { return resolve(e.Command) == resolve(plugin.Command) })
	default:
		return false
	}
}

// kubeconfigEntries returns a config as a kubeconfig would have it, so that both are validated by the same code.
func kubeconfigEntries(config *rest.Config) (*clientcmdapi.Cluster, *clientcmdapi.AuthInfo) {
	cluster := &clientcmdapi.Cluster{
		Server: config.Host, TLSServerName: config.ServerName, InsecureSkipTLSVerify: config.Insecure, CertificateAuthorityData: config.CAData,
	}
	user := &clientcmdapi.AuthInfo{
		ClientCertificateData: config.CertData, ClientKeyData: config.KeyData,
		Token: config.BearerToken, Username: config.Username, Password: config.Password,
		Impersonate: config.Impersonate.UserName, ImpersonateUID: config.Impersonate.UID,
		ImpersonateGroups: slices.Clone(config.Impersonate.Groups), ImpersonateUserExtra: maps.Clone(config.Impersonate.Extra),
		Exec: config.ExecProvider.DeepCopy(),
	}
	for key, values := range user.ImpersonateUserExtra {
		user.ImpersonateUserExtra[key] = slices.Clone(values)
	}
	if user.Exec != nil {
		cluster.Extensions = map[string]runtime.Object{execExtension: user.Exec.Config}
	}
	return cluster, user
}

// setProxy asks a config's Proxy, which may be nil, for the way to the server. The answer is kept in place of the
// function, so that another proxy counts as a change and another closure does not.
func (s *settings) setProxy(choose func(*http.Request) (*url.URL, error)) error {
	if choose == nil {
		return nil
	}
	request := &http.Request{Method: http.MethodGet, URL: parseURL(s.Server, "https", "http"), Header: http.Header{}}
	chosen, err := task.Guard("it", func() (*url.URL, error) { return choose(request) })
	_, unparsed := errors.AsType[*url.Error](err)
	switch {
	case unparsed, err != nil && !task.Panicked(err) && strings.Contains(err.Error(), "@"):
		return errors.New("its Proxy has failed, with an error that is left out because it may quote a password; check the proxy's URL")
	case err != nil:
		return fmt.Errorf("its Proxy has failed: %s", err.Error())
	case chosen == nil:
		s.Trusted.Direct = true
		return nil
	}
	proxy := parseURL(chosen.String(), "http", "https", "socks5", "socks5h")
	if proxy == nil {
		return errors.New("its Proxy has returned no valid http://, https:// or socks5:// URL")
	}
	s.Proxy = strings.TrimRight(proxy.String(), "/")
	return nil
}
