package breaker_test

import (
	"errors"
	"fmt"

	"github.com/goetcdpool/go-etcdpool/breaker"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

func Example() {
	b := breaker.New(breaker.Options{Failures: 2}, func() { fmt.Println("tripped: read the credentials again") })

	for range 3 {
		done, err := b.Allow()
		if err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println("dialling")
		done(remoteerr.New(remoteerr.APIServer, remoteerr.Refused, errors.New("connection refused")))
	}

	// The owner makes a trial at b.RetryAt(), and this one succeeds.
	b.Reset()
	_, err := b.Allow()
	fmt.Println(err)
	// Output:
	// dialling
	// dialling
	// tripped: read the credentials again
	// cannot reach the API server (Refused, breaker open): connection refused
	// <nil>
}
