package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/types"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
	"github.com/goetcdpool/go-etcdpool/internal/hint"
	"github.com/goetcdpool/go-etcdpool/remoteerr"
)

// This file explains the failures that come from how the user has chosen to reach etcd: the address, TLS, the certificate
// and the password. They say nothing about the cluster's health.

// etcdSays reports whether an error has one of etcd's refusals. Older releases may put "auth: " before it.
func etcdSays(err error, refusal string) bool {
	return says(err, "etcdserver: "+refusal) || says(err, "auth: "+refusal)
}

func lacksUser(err error) bool { return etcdSays(err, "user name is empty") }

// lacksRole also covers a client certificate whose common name is no user of etcd's.
func lacksRole(err error) bool {
	return etcdSays(err, "permission denied") || etcdSays(err, "user name not found") || etcdSays(err, "user not found")
}

// ownWords puts the command's terms in place of the library's options, and explains etcd's refusal of a stranger. It
// leaves out that the pool's breaker is open, which says nothing about the cluster.
var ownWords = strings.NewReplacer(
	", breaker open)", ")",
	"which needs Policy.AllowInsecureEtcd", "which needs http:// endpoints",
	"the credentials from a layout with no etcd CA, with the password", "the password",
	rpctypes.ErrUserEmpty.Error(), "etcd has authentication on, and was given no user and password",
)

// says reports whether an error has a text. The library marks its causes in no other way, and etcd's come in several types.
func says(err error, text string) bool { return err != nil && strings.Contains(err.Error(), text) }

func isWrongPassword(err error) bool { return says(err, "etcd refused the user or the password") }

// asConnectionError makes a connection error of the answers which show that this way in will never do.
func asConnectionError(err error) error {
	switch {
	case errors.Is(err, remoteerr.ErrConnection):
		return err
	case lacksUser(err):
		return remoteerr.New(remoteerr.Etcd, remoteerr.Unauthorized, rpctypes.ErrUserEmpty)
	case errors.Is(err, hint.ErrProxyList):
		return remoteerr.New(remoteerr.Etcd, remoteerr.Unreachable, hint.ErrProxyList)
	default:
		return err
	}
}

// inspectEtcd is Admin.Inspect, with the faults of the way in told apart from those of the cluster.
func (f *fleet) inspectEtcd(ctx context.Context, key types.NamespacedName) (etcdadmin.Report, error) {
	report, err := f.admin.Inspect(ctx, key)
	denied := lacksRole(err) || slices.ContainsFunc(report.Members, func(m etcdadmin.Member) bool { return lacksRole(m.Cause) })
	switch {
	case denied && len(answering(report)) == 0:
		return etcdadmin.Report{}, remoteerr.New(remoteerr.Etcd, remoteerr.Unauthorized, rpctypes.ErrPermissionDenied)
	case err == nil && f.plan(key).byAddress():
		return inTermsOfAddresses(report), nil
	default:
		return report, asConnectionError(err)
	}
}

// isLimited reports whether etcd lets the user see its status and not its data. It reads a key that only a role for
// all keys covers, since the calls that need the role root are all costly or go into etcd's log.
func (f *fleet) isLimited(ctx context.Context, key types.NamespacedName, report etcdadmin.Report) bool {
	members := answering(report)
	if len(members) == 0 {
		return false
	}
	client, err := f.EtcdMember(ctx, key, members[0].Node)
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, f.dialTimeout)
		defer cancel()
		_, err = client.Get(ctx, "\x00", clientv3.WithSerializable(), clientv3.WithCountOnly())
	}
	return lacksRole(err) || lacksUser(err)
}

// outOfSight is why a member is not asked: none of its client URLs leads to it alone from here.
type outOfSight struct{ urls []string }

func (o outOfSight) Error() string {
	return fmt.Sprintf("it cannot be asked from here: the address that it advertises, %s, does not lead to it alone", strings.Join(o.urls, " or "))
}

func isOutOfSight(m etcdadmin.Member) bool { return errors.As(m.Cause, new(outOfSight)) }

func countOutOfSight(report etcdadmin.Report) (count int) {
	for _, m := range report.Members {
		if isOutOfSight(m) {
			count++
		}
	}
	return count
}

// inTermsOfAddresses rewords a report whose nodes are addresses. They are no list of machines, so a member that is at none
// of them disagrees with nothing.
func inTermsOfAddresses(report etcdadmin.Report) etcdadmin.Report {
	report.Members, report.Disagreements = slices.Clone(report.Members), slices.Clone(report.Disagreements)
	for i, m := range report.Members {
		if m.Node == "" && m.Name != "" && m.Health == etcdadmin.Unknown {
			report.Members[i].Cause = outOfSight{m.ClientURLs}
		}
	}
	for i, d := range report.Disagreements {
		if d.Kind == etcdadmin.NodeWithoutMember {
			report.Disagreements[i].Message = "no etcd member is known to be at " + d.Node
		}
	}
	report.Disagreements = slices.DeleteFunc(report.Disagreements, func(d etcdadmin.Disagreement) bool { return d.Kind == etcdadmin.MemberWithoutNode })
	return report
}

// accessRemedy returns the remedy for a failure of this kind, or nil for any other.
func accessRemedy(cause error, c console) remedy {
	either := func(standalone remedy, managed string) remedy {
		if c.standalone {
			return standalone
		}
		return advise(managed)
	}
	switch {
	case isWrongPassword(cause):
		return either(advise("Check the user and the password. With --password or ETCDCTL_PASSWORD, all of --user is the name, also after a colon."),
			"Check the user in --profiles, and the password in its Secret.")
	case lacksUser(cause):
		return either(advise("Pass --user, and its password.", c.etcdpool("doctor", "--user=root")), "Give the cluster a user and a password in --profiles.")
	case lacksRole(cause):
		const lacking = "etcd has authentication on, and this user lacks a role. With no password, the user is the client certificate's common name. "
		return either(advise(lacking+"Pass a --user that has the role root, or grant that role.", c.etcdpool("doctor", "--user=root")),
			lacking+"In --profiles, give the cluster a user that has the role root, or grant that role.")
	case says(cause, "it gave no TLS answer"):
		return either(advise("If etcd serves plain HTTP, give --endpoints as http://host:port, with no CA or certificate.", c.overPlainHTTP()),
			"If etcd serves plain HTTP, give its addresses as http://host:port, in --etcd-endpoints or --profiles.")
	case says(cause, "closed the connection at plain HTTP"):
		return either(advise("If etcd serves TLS, give --endpoints as https://host:port, and pass --cacert."), "If etcd serves TLS, give its addresses as https://host:port.")
	case c.noCertificate && failedWith(cause, remoteerr.Unauthorized):
		return either(advise("etcd asks for a client certificate: pass --cert and --key."), "etcd asks for a client certificate: take noClientCert out of --profiles.")
	case c.byAddress() && says(cause, "it is a learner"):
		return advise("A learner does not list the members. Give a voter's address too.")
	case errors.Is(cause, hint.ErrProxyList):
		return advise("Give a member's own address in place of the proxy's. They are in the proxy's --endpoints.")
	}
	return nil
}

// overPlainHTTP returns the doctor's command for the same addresses with no TLS, and so with no login. It is "" for tunnels.
func (c console) overPlainHTTP() string {
	if len(c.endpoints) == 0 {
		return ""
	}
	addresses := strings.ReplaceAll(strings.Join(c.endpoints, ",http://"), "https://", "")
	return sh("%s doctor --endpoints=%s", c.program, "http://"+addresses)
}
