package standin

import (
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"math/big"
	"runtime"

	"golang.org/x/sync/errgroup"
)

const (
	keyBits  = 2048
	exponent = 65537
	// keysPerCluster are those of the two CAs, the API server, its administrator and the members.
	keysPerCluster = 4 + Members
)

// Primes makes RSA keys quickly: each pair of them is a key of its own, so 222
// are enough for 3,500 clusters. Such keys cost as much to use as any. They
// protect nothing, since two that share a prime give each other away.
type Primes []*big.Int

// NewPrimes returns enough primes for so many clusters.
func NewPrimes(clusters int) (Primes, error) {
	n := 2
	for n*(n-1)/2 < clusters*keysPerCluster {
		n += 2
	}
	primes := make(Primes, n)
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := 0; i < n; i += 2 {
		group.Go(func() error {
			key, err := rsa.GenerateKey(rand.Reader, keyBits)
			if err == nil {
				copy(primes[i:i+2], key.Primes)
			}
			return err
		})
	}
	return primes, group.Wait()
}

// key returns the key of a pair. They are counted (0,1), (0,2), (1,2), (0,3) and so on.
func (primes Primes) key(pair int) (*rsa.PrivateKey, error) {
	low, high := pair, 1
	for low >= high {
		low, high = low-high, high+1
	}
	if high >= len(primes) {
		return nil, fmt.Errorf("%d primes are too few: make them for all the clusters", len(primes))
	}
	p, q, one := primes[low], primes[high], big.NewInt(1)
	totient := new(big.Int).Mul(new(big.Int).Sub(p, one), new(big.Int).Sub(q, one))
	key := &rsa.PrivateKey{
		PublicKey: rsa.PublicKey{N: new(big.Int).Mul(p, q), E: exponent},
		D:         new(big.Int).ModInverse(big.NewInt(exponent), totient),
		Primes:    []*big.Int{p, q},
	}
	key.Precompute()
	return key, key.Validate()
}
