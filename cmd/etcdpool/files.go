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

	"k8s.io/client-go/tools/clientcmd"

	"github.com/goetcdpool/go-etcdpool/kubeconfig"
)

// maxFile is the limit that package kubeconfig puts on a credential.
const maxFile = 1 << 20

// readFile reads a file, and fails if it is larger than maxFile or the command is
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
	return data, err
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
	for name, entry := range config.Contexts {
		if name != config.CurrentContext && len(config.Contexts) > 1 {
			continue
		}
		if cluster := config.Clusters[entry.Cluster]; cluster != nil {
			embed(&cluster.CertificateAuthority, &cluster.CertificateAuthorityData)
		}
		if user := config.AuthInfos[entry.AuthInfo]; user != nil {
			embed(&user.ClientCertificate, &user.ClientCertificateData)
			embed(&user.ClientKey, &user.ClientKeyData)
			token := []byte(user.Token)
			embed(&user.TokenFile, &token)
			user.Token = strings.TrimPrefix(string(token), "\ufeff")
		}
	}
	if err == nil && embedded {
		item.Data, err = clientcmd.Write(*config)
	}
	return item, err
}
