package main

import (
	"errors"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file explains the failures that come from how the user has chosen to reach etcd: TLS, certificate and password.

// These end etcd's refusals. Newer releases put "etcdserver: " before them, and older ones may put "auth: ".
const (
	noUser       = "user name is empty"
	noPermission = "permission denied"
)

func etcdSays(err error, refusal string) bool {
	return says(err, "etcdserver: "+refusal) || says(err, "auth: "+refusal)
}

// ownWords puts the command's terms in place of the library's options, and explains etcd's refusal of a stranger.
var ownWords = strings.NewReplacer(
	"which needs Policy.AllowInsecureEtcd", "which needs http:// endpoints",
	"the credentials from a layout with no etcd CA, with the password", "the password",
	rpctypes.ErrUserEmpty.Error(), "etcd has authentication on, and was given no user and password",
)

// says reports whether an error has a text. The library marks its causes in no other way, and etcd's come in several types.
func says(err error, text string) bool { return err != nil && strings.Contains(err.Error(), text) }

// asUnauthorized makes etcd's refusal for want of a password a connection error, like that for a wrong password. It says
// nothing about the cluster's health. Any other error is returned as it is.
func asUnauthorized(err error) error {
	if etcdSays(err, noUser) && !errors.Is(err, remoteerr.ErrConnection) {
		return remoteerr.New(remoteerr.Etcd, remoteerr.Unauthorized, rpctypes.ErrUserEmpty)
	}
	return err
}

// accessRemedy returns the remedy for a failure of this kind, or "" for any other.
func accessRemedy(cause error, p plan) string {
	either := func(standalone, managed string) string {
		if p.standalone {
			return standalone
		}
		return managed
	}
	switch {
	case says(cause, "etcd refused the user or the password"):
		return either("Check the user and the password. With --password or ETCDCTL_PASSWORD, all of --user is the name, also after a colon.",
			"Check the user in --profiles, and the password in its Secret.")
	case etcdSays(cause, noUser):
		return either("Pass --user, and its password.", "Give the cluster a user and a password in --profiles.")
	case etcdSays(cause, noPermission):
		return either("etcd has authentication on: pass a --user that has the role root, and its password.",
			"etcd has authentication on: in --profiles, give the cluster a user that has the role root, and its password.")
	case says(cause, "it gave no TLS answer"):
		return either("If etcd serves plain HTTP, give --endpoints as http://host:port, with no CA or certificate.",
			"If etcd serves plain HTTP, give its addresses as http://host:port, in --etcd-endpoints or --profiles.")
	case says(cause, "closed the connection at plain HTTP"):
		return either("If etcd serves TLS, give --endpoints as https://host:port, and pass --cacert.",
			"If etcd serves TLS, give its addresses as https://host:port.")
	case p.noCertificate && failedWith(cause, remoteerr.Unauthorized):
		return either("etcd asks for a client certificate: pass --cert and --key.",
			"etcd asks for a client certificate: take noClientCert out of --profiles.")
	}
	return ""
}
