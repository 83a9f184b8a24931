package main

import (
	"bytes"
	"os"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/goetcdpool/go-etcdpool/internal/testutil"
)

// withHungPlugin gives a kubeconfig a plugin that hangs until the test has ended.
func withHungPlugin(t *testing.T, kubeconfig []byte) []byte {
	config := testutil.Must(clientcmd.Load(kubeconfig))
	config.AuthInfos["user"] = &clientcmdapi.AuthInfo{Exec: &clientcmdapi.ExecConfig{
		APIVersion: "client.authentication.k8s.io/v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
		Command: "/bin/sh", Args: []string{"-c", `while [ -e "$0" ]; do sleep 0.1; done`, t.TempDir()},
	}}
	return testutil.Must(clientcmd.Write(*config))
}

func TestAHungPluginIsNamed(t *testing.T) {
	t.Parallel()
	t.Run("of the cluster", func(t *testing.T) {
		t.Parallel()
		s := newSite(t, testutil.EtcdOptions{})
		secret := s.KubeconfigSecret()
		secret.Data["value"] = withHungPlugin(t, secret.Data["value"])
		s.store(secret)
		s.run(exitUnreachable, "doctor prod --allow-exec /bin/sh", `the exec plugin "/bin/sh" did not answer`, "exec command by hand")
	})
	t.Run("or one that fails", func(t *testing.T) {
		t.Parallel()
		s := newSite(t, testutil.EtcdOptions{})
		secret := s.KubeconfigSecret()
		secret.Data["value"] = bytes.Replace(withHungPlugin(t, secret.Data["value"]), []byte("while "), []byte("exit 1; while "), 1)
		s.store(secret)
		s.run(exitUnreachable, "doctor prod --allow-exec /bin/sh", `the exec plugin "/bin/sh" failed`, "exec command by hand")
	})
	t.Run("of the management cluster", func(t *testing.T) {
		t.Parallel()
		s := newSite(t, testutil.EtcdOptions{})
		testutil.NoError(t, os.WriteFile(s.management, withHungPlugin(t, testutil.Must(os.ReadFile(s.management))), 0o600))
		s.run(exitError, "doctor prod --request-timeout 200ms", "reading from the management cluster", "exec plugin")
	})
}
