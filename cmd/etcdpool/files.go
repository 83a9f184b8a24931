package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// maxFile is the limit that package kubeconfig puts on a credential.
const maxFile = 1 << 20

// readFile reads a text file as UTF-8, and fails if it is larger than maxFile or the command is
// interrupted. So it returns even if the file is a pipe or a device that never ends.
func readFile(ctx context.Context, path string) ([]byte, error) {
	return untilInterrupted(ctx, func() ([]byte, error) { return readLimited(path) })
}

func readLimited(path string) ([]byte, error) {
	file, err := os.Open(path) //nolint:gosec // The user has named it.
	if err != nil {
		return nil, withRootHint(err)
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("%s is over the limit of 1 MiB: check that it is the right file", path)
	}
	if err != nil {
		return nil, err
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return data, err
}

// typedPath undoes what a shell or an env file has left in a path: quotes, a carriage return, or "~" for the home folder.
func typedPath(text string) string {
	if exists(text) {
		return text
	}
	path := unquote(text)
	if rest, inHome := strings.CutPrefix(path, "~/"); inHome {
		if home, err := os.UserHomeDir(); err == nil {
			return filepath.Join(home, rest)
		}
	}
	return path
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

func checkFolder(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", path)
	}
	return withRootHint(err)
}

func withRootHint(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; a node's keys need root", err)
	}
	return err
}

// exists reports whether path exists. It also returns true if permission is denied, so that
// the caller goes on to read the path and reports that error.
func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil || errors.Is(err, fs.ErrPermission)
}

func readItem(ctx context.Context, path string) (kubeconfig.Item, error) {
	data, err := readFile(ctx, path)
	return kubeconfig.Item{Data: data, Origin: path}, err
}

// readKubeconfig reads a kubeconfig and embeds the files that the context in use refers to. The pool refuses file paths
// because a Secret must not read local files, but this kubeconfig is the user's own.
func readKubeconfig(ctx context.Context, path string) (kubeconfig.Item, error) {
	item, err := readItem(ctx, path)
	if err != nil {
		return item, err
	}
	config, err := clientcmd.Load(item.Data)
	if err != nil {
		return item, nil //nolint:nilerr // The loader says what is wrong, and quotes no credential.
	}
	embedded := false
	embed := func(reference *string, into *[]byte) {
		if *reference == "" || err != nil {
			return
		}
		if !filepath.IsAbs(*reference) {
			*reference = filepath.Join(filepath.Dir(path), *reference)
		}
		*into, err = readFile(ctx, *reference)
		*reference, embedded = "", true
	}
	inUse := contextInUse(config)
	if cluster := config.Clusters[inUse.Cluster]; cluster != nil {
		embed(&cluster.CertificateAuthority, &cluster.CertificateAuthorityData)
	}
	if user := config.AuthInfos[inUse.AuthInfo]; user != nil {
		embed(&user.ClientCertificate, &user.ClientCertificateData)
		embed(&user.ClientKey, &user.ClientKeyData)
		token := []byte(user.Token)
		embed(&user.TokenFile, &token)
		user.Token = string(token)
	}
	if err == nil && embedded {
		item.Data, err = clientcmd.Write(*config)
	}
	return item, err
}

// contextInUse returns the current context or else, as package kubeconfig does, the only one. It is empty if there is neither.
func contextInUse(config *clientcmdapi.Config) *clientcmdapi.Context {
	for name, entry := range config.Contexts {
		if name == config.CurrentContext || len(config.Contexts) == 1 {
			return entry
		}
	}
	return &clientcmdapi.Context{}
}
