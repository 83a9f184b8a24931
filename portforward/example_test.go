package portforward_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http/httptest"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/goetcdpool/go-etcdpool/portforward"
)

func ExampleDialer_Dial() {
	// This stands in for a cluster whose pods echo what they are sent.
	cluster := httptest.NewServer(echo)
	defer cluster.Close()

	dialer, err := portforward.New(&rest.Config{Host: cluster.URL})
	if err != nil {
		log.Fatal(err)
	}

	// The timeout bounds the dial, and not the connection.
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	conn, err := dialer.Dial(ctx, types.NamespacedName{Namespace: "kube-system", Name: "etcd-cp-1"}, 2379)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	if _, err := conn.Write([]byte("hello")); err != nil {
		log.Fatal(err)
	}
	answer := make([]byte, 5)
	if _, err := io.ReadFull(conn, answer); err != nil {
		log.Fatal(err) // It matches portforward.ErrRefused if nothing listens.
	}
	fmt.Printf("%s says %s\n", conn.RemoteAddr(), answer)
	// Output: kube-system/etcd-cp-1:2379 says hello
}
