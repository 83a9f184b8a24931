package kubeconfig

import (
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/runtime"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// settings is all that a kubeconfig says about the context in use, in canonical form. Fields are exported so that the
// JSON, which is hashed, covers them all. It is filled in field by field, so that a field that a later kubeconfig
// version adds cannot take effect unchecked.
type settings struct {
	Server, ServerName, Proxy    string
	CA, Cert, Key                string
	Token, Username, Password    string
	Insecure, DisableCompression bool
	// CertExpired is hashed so that the certificate's expiry counts as a change of credentials: from then on, the
	// server identifies the user by the token or the password.
	CertExpired bool

	Impersonate, ImpersonateUID string
	ImpersonateGroups           []string            `json:",omitempty"`
	ImpersonateExtra            map[string][]string `json:",omitempty"`

	Exec       *clientcmdapi.ExecConfig
	ExecConfig runtime.Object

	// Trusted is nil unless the settings have come from a rest.Config.
	Trusted *trustedSettings

	names    fieldNames
	expiries []Expiry
}

// fieldNames are what messages call the fields that settings are read from.
type fieldNames struct{ server, ca, cert, key, token string }

var kubeconfigNames = fieldNames{
	server: "server", ca: "certificate-authority-data", cert: "client-certificate-data", key: "client-key-data", token: "token",
}

func parseSettings(text string, policy Policy) (*settings, error) {
	cluster, user, err := readContext(text)
	if err != nil {
		return nil, err
	}
	if err := policy.check(cluster, user); err != nil {
		return nil, err
	}
	s := &settings{names: kubeconfigNames, DisableCompression: cluster.DisableCompression}
	if err := s.setAddress(cluster); err != nil {
		return nil, err
	}
	if strings.HasPrefix(s.Server, "http://") {
		if !policy.AllowInsecure {
			return nil, errors.New("an http:// server is not allowed; use https://, or set Policy.AllowInsecure")
		}
		return s, nil
	}
	if err := s.setTrust(cluster); err != nil {
		return nil, err
	}
	if err := s.setCertificate(user); err != nil {
		return nil, err
	}
	if err := s.setUser(cluster, user); err != nil {
		return nil, err
	}
	// Without this check, a file that was cut short before the user's credentials would load. The pool might not notice
	// either, because the server may answer an anonymous probe.
	if s.Cert == "" && s.Token == "" && s.Username == "" && s.Exec == nil && !policy.AllowInsecure {
		return nil, errors.New("the context's user has no credentials; give a token or a client certificate, or set Policy.AllowInsecure")
	}
	return s, nil
}

func (s *settings) setAddress(cluster *clientcmdapi.Cluster) error {
	raw := strings.TrimSpace(cluster.Server)
	if raw == "" {
		return errors.New("the cluster has no server; set it to https://host:port")
	}
	if !strings.Contains(raw, "://") {
		raw = "https://" + raw
	}
	server := parseURL(raw, "https", "http")
	if server == nil {
		return fmt.Errorf("%s is not a valid URL; write https://host:port, with an IPv6 address in brackets and an @ in the path as %%40", s.names.server)
	}
	if server.User != nil {
		return fmt.Errorf("%s has a user name or password in it; move the credentials to the user's entry", s.names.server)
	}
	s.Server = strings.TrimRight(server.String(), "/")

	if raw := strings.TrimSpace(cluster.ProxyURL); raw != "" {
		proxy := parseURL(raw, "http", "https", "socks5")
		if proxy == nil {
			return errors.New("proxy-url is not a valid URL; write http://, https:// or socks5://host:port, and percent-encode any password")
		}
		s.Proxy = strings.TrimRight(proxy.String(), "/")
	}
	return nil
}

// parseURL returns nil for a bad URL. It drops url.Parse's error, which could quote a password.
func parseURL(raw string, schemes ...string) *url.URL {
	u, err := url.Parse(raw)
	if err != nil || !slices.Contains(schemes, u.Scheme) || u.Hostname() == "" {
		return nil
	}
	if strings.Contains(u.Hostname(), ":") && !strings.HasPrefix(u.Host, "[") {
		return nil
	}
	// An @ that was not parsed as the end of a user name may mean that a password has an unescaped /, ? or #. url.Parse
	// then takes the text before that character for the host, so refuse the URL.
	if u.User == nil && strings.Contains(raw, "@") {
		return nil
	}
	if u.Port() != "" {
		if port, err := strconv.ParseUint(u.Port(), 10, 16); err != nil || port == 0 {
			return nil
		}
	}
	if !strings.Contains(u.Host, "%") { // An IPv6 zone is case-sensitive.
		u.Host = strings.ToLower(u.Host)
	}
	return &url.URL{Scheme: u.Scheme, User: u.User, Host: u.Host, Path: u.Path, RawPath: u.RawPath}
}

func (s *settings) setTrust(cluster *clientcmdapi.Cluster) error {
	s.ServerName, s.Insecure = strings.TrimSpace(cluster.TLSServerName), cluster.InsecureSkipTLSVerify
	if len(cluster.CertificateAuthorityData) == 0 {
		return nil
	}
	if s.Insecure {
		return errors.New("it has both insecure-skip-tls-verify and certificate-authority-data; remove one")
	}
	bundle, err := parseBundle(decodeText(cluster.CertificateAuthorityData))
	if err != nil {
		return fieldError(s.names.ca, cluster.CertificateAuthorityData, err)
	}
	s.CA = encodeCertificates(bundle.trusted)
	s.expiries = append(s.expiries, Expiry{credentialAPICA, bundle.notAfter})
	return nil
}

func (s *settings) setCertificate(user *clientcmdapi.AuthInfo) error {
	hasCert, hasKey := len(user.ClientCertificateData) > 0, len(user.ClientKeyData) > 0
	// A server that rejects the certificate goes on to check the Authorization header, so an expired certificate is no
	// error if the user also has a token or a user name. An exec plugin does not count as a source of that header,
	// because client-go does not run the plugin if there is a certificate.
	hasHeader := strings.TrimSpace(user.Token) != "" || user.Username != ""
	switch {
	case !hasCert && (!hasKey || hasHeader || user.Exec != nil):
		return nil
	case hasCert != hasKey:
		return fmt.Errorf("it has only one of %s and %s; give both", s.names.cert, s.names.key)
	}
	certs, err := parseCertificates(decodeText(user.ClientCertificateData))
	if err != nil {
		return fieldError(s.names.cert, user.ClientCertificateData, err)
	}
	key, err := parseClientKey(decodeText(user.ClientKeyData), certs)
	if err != nil {
		return fieldError(s.names.key, user.ClientKeyData, err)
	}
	client, err := clientChainFor(key, certs, hasHeader)
	if err != nil {
		return fmt.Errorf("%s and %s: %w", s.names.cert, s.names.key, err)
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return fmt.Errorf("%s: %w; use an RSA, ECDSA or Ed25519 key", s.names.key, err)
	}
	s.Cert, s.Key = encodeCertificates(client.certs), string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	s.CertExpired = client.expired
	if !client.expired {
		s.expiries = append(s.expiries, Expiry{credentialAPICertificate, client.notAfter})
	}
	return nil
}

var errRedacted = errors.New("it is the placeholder that `kubectl config view` prints; run that with --raw")

func fieldError(field string, data []byte, err error) error {
	// The two placeholders that kubectl prints happen to be valid base64, so they have been decoded like real data.
	// Encode the data again to recognise them.
	if written := base64.StdEncoding.EncodeToString(data); written == "DATA+OMITTED" || written == "REDACTED" {
		err = errRedacted
	}
	return fmt.Errorf("%s: %w", field, err)
}

// execExtension is the cluster extension that is handed to an exec plugin.
const execExtension = "client.authentication.k8s.io/exec"

func (s *settings) setUser(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) error {
	s.Token, s.Username, s.Password = strings.TrimSpace(user.Token), user.Username, user.Password
	s.Impersonate, s.ImpersonateUID = user.Impersonate, user.ImpersonateUID
	s.ImpersonateGroups, s.ImpersonateExtra = user.ImpersonateGroups, user.ImpersonateUserExtra
	switch {
	case s.Token == "REDACTED":
		return fmt.Errorf("%s: %w", s.names.token, errRedacted)
	case strings.ContainsFunc(s.Token, func(r rune) bool { return r == ' ' || r == unicode.ReplacementChar || !unicode.IsPrint(r) }):
		return fmt.Errorf("%s has a space, a line break or a character that cannot be printed; give the token alone, on one line", s.names.token)
	case s.Token != "" && s.Username+s.Password != "":
		return errors.New("the user has both a token and a username or password; remove one")
	case s.Impersonate == "" && len(s.ImpersonateUID)+len(s.ImpersonateGroups)+len(s.ImpersonateExtra) > 0:
		return errors.New("as-uid, as-groups and as-user-extra need a user to impersonate; set as, or remove them")
	}
	if notAfter, ok := tokenExpiry(s.Token); ok {
		s.expiries = append(s.expiries, Expiry{credentialAPIToken, notAfter})
	}
	if user.Exec != nil {
		s.Exec, s.ExecConfig = user.Exec, cluster.Extensions[execExtension]
		s.Exec.InteractiveMode, s.Exec.InstallHint = clientcmdapi.NeverExecInteractiveMode, ""
	}
	return nil
}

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

// selectContext returns the context in use. Like client-go, it treats a missing name as the name "".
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
