// Package kubeconfig turns Secrets into validated credentials for a remote
// cluster's API server and etcd.
//
// A [Source] reads Secrets, a [Layout] says which key holds what, and a [Loader] puts the two together. The Loader
// returns an immutable [API] or [Etcd], and returns the previous value when nothing that matters has changed, so
// comparing pointers tells whether to reconnect. The package keeps no state and starts no goroutine.
//
// # Secrets are data
//
// A kubeconfig cannot name a local file or an auth-provider. It cannot run a program or turn off verification of the
// server unless the [Policy] allows it. Only the context in use is checked, and nothing is taken from the other
// contexts. Values over 1 MiB are refused, and so is YAML that has too many items or expands too far.
//
// A rest.Config in [Loader.RESTConfig] is the operator's own, and is trusted with files and programs.
//
// # Input
//
// Kubeconfigs may be YAML or JSON. They and PEM files may be UTF-8 or UTF-16,
// with or without a byte order mark, with any line ending. PEM blocks may be
// indented, in any order, and have text around them. Keys may be PKCS #1,
// PKCS #8 or SEC 1. A kubeconfig with one context needs no current-context.
//
// A kubeconfig that client-go can use gives the same identity and trust here, apart from
// the exceptions in contributing/kubeconfig.md. Ambiguous input is refused, such as two
// kubeconfigs in one value, two different servers for the cluster in use, or a bundle
// with one damaged certificate.
//
// # Errors
//
// Every error of a Loader is a [*remoteerr.RemoteClusterConnectionError] that names the Secret, the key, the cause and
// the remedy, and quotes no credential. Its Reason is CredentialsMissing, CredentialsInvalid or NotManaged, unless a
// Source or [Signer] chose another with [remoteerr.New]. The error cannot be mistaken for an answer of the remote API
// server: apierrors.IsNotFound and its like are false. Use errors.Is with [ErrNotFound] to learn that a needed Secret
// does not exist.
package kubeconfig
