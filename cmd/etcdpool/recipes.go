package main

import (
	"cmp"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/goetcdpool/go-etcdpool/etcdadmin"
)

// This file has the remedies that change a cluster. The user runs them: this program only prints them.

func answering(report etcdadmin.Report) []etcdadmin.Member {
	return slices.DeleteFunc(slices.Clone(report.Members), func(m etcdadmin.Member) bool { return !m.Answered })
}

// viaVoter returns a command of etcdctl that is sent to a healthy voter other than avoid, or "" if there is none.
func (c console) viaVoter(report etcdadmin.Report, avoid uint64, args ...string) string {
	for _, m := range report.Members {
		if m.Health == etcdadmin.Healthy && !m.Learner && m.ID != avoid {
			return c.etcdctl(m) + words(args...)
		}
	}
	return ""
}

// removal returns the command that removes a member, or "" if that would endanger the quorum.
func (c console) removal(report etcdadmin.Report, id uint64) string {
	if !report.MayRemove(id).Allowed {
		return ""
	}
	return c.viaVoter(report, id, "member", "remove", hex(id))
}

// freeSpace compacts and defragments and, if there is an alarm, disarms it.
func (c console) freeSpace(report etcdadmin.Report, alarm bool) remedy {
	if !report.Quorum {
		return advise("Space can be freed only with a quorum: mend that first.")
	}
	var followers, leader []string
	for _, m := range answering(report) {
		if command := c.etcdctl(m) + " --command-timeout=10m defrag"; m.ID == report.Leader {
			leader = append(leader, command)
		} else if !m.Learner {
			followers = append(followers, command)
		}
	}
	defragment := "Defragment one member at a time, the leader last. Each serves nothing meanwhile."
	if report.FaultTolerance == 0 {
		defragment += " No voter is known to be spare, so all of etcd may pause."
	}
	if len(followers)+len(leader) < groupVoters(report).total() {
		defragment += " Do the same for the voters that do not answer here, on their machines."
	}
	r := advise("Discard the history, after which watchers list afresh. If etcd says that it has been compacted, go on."+c.howToRun(),
		c.viaVoter(report, 0, "--command-timeout=10m", "compact", "--physical", strconv.FormatInt(report.Revision, 10)),
	).then(defragment, chain(slices.Concat(followers, leader)...))
	for _, m := range report.Members {
		if m.Learner && fullness(m) >= quotaNotice {
			r = r.then("The learner "+memberName(m)+" is full too, and etcd does not defragment a learner. Remove it, and add it again later with an empty data folder.", c.removal(report, m.ID))
		}
	}
	if alarm {
		r = r.then("Disarm the alarm.", c.viaVoter(report, 0, "alarm", "disarm"))
	}
	return r.then("Check. If a database is still near its quota, delete keys, or restart the members with a higher --quota-backend-bytes.", c.etcdpool("doctor"))
}

// replaceMembers is the remedy for members whose data is wrong.
func (c console) replaceMembers(report etcdadmin.Report, wrong ...uint64) remedy {
	var save string
	for _, m := range report.Members {
		if m.Health == etcdadmin.Healthy && !m.Learner && !slices.Contains(wrong, m.ID) {
			save = cmp.Or(save, c.snapshotOf(m))
		}
	}
	if save == "" {
		return advise("No member is known to hold sound data. Compare them, and restore the cluster from the right one or from a backup.", c.etcdpool("doctor", "--compare-data"))
	}
	// Each removal changes what the next may do, so only the first is offered.
	return advise("Save a snapshot of a sound member.", save).
		then("Remove the damaged member, and add it again with an empty data folder. Then run doctor again."+c.howToRun(), c.removal(report, wrong[0]))
}

// snapshotOf names the member by its ID, which is the one thing about it that is unique.
func (c console) snapshotOf(m etcdadmin.Member) string {
	return c.etcdpool("snapshot", "--member", hex(m.ID), "etcd-"+c.stamp+"-"+hex(m.ID)+".db")
}

func (c console) snapshotEach(report etcdadmin.Report) (commands []string) {
	for _, m := range answering(report) {
		commands = append(commands, c.snapshotOf(m))
	}
	return commands
}

func (c console) snapshotFile() string { return "etcd-" + c.stamp + ".db" }

const (
	lastResort = "Only if too few can ever return: make sure that etcd stays stopped on all other machines, or there will be two clusters. "
	afterReset = "Restart the API servers. Then add the other members again, one at a time, each with an empty data folder."
)

// regainQuorum is the remedy for a lost quorum while a member still answers.
func (c console) regainQuorum(report etcdadmin.Report) remedy {
	return slices.Concat(c.saveSurvivor().then("Start the members that are down. With a majority back, etcd goes on, and nothing is lost."), c.restoreSurvivor(report))
}

// confirmQuorum is the remedy when too few members answer to tell. A machine that is switched off looks like one that is
// cut off, so only the user can find out which it is.
func (c console) confirmQuorum(report etcdadmin.Report) remedy {
	const look = "The quorum may hold among the members that are out of reach: mend the way to them, or run doctor on their machines. Start those that are down."
	return slices.Concat(c.saveSurvivor().then(look), c.restoreSurvivor(report))
}

func (c console) saveSurvivor() remedy {
	return advise("Save a snapshot now, and do not restart a member that answers: with no quorum it would not answer again.", c.etcdpool("snapshot", c.snapshotFile()))
}

func (c console) restoreSurvivor(report etcdadmin.Report) remedy {
	survivors := answering(report)
	switch {
	case len(survivors) == 0:
		return nil
	case c.node.isRestorable() && slices.ContainsFunc(survivors, func(m etcdadmin.Member) bool { return m.Name == c.node.Name }):
		return c.restoreHere(c.snapshotFile(), "")
	}
	m := survivors[0]
	return advise(lastResort+"Then restore the snapshot on the machine of "+memberName(m)+", and start its etcd with the new folder as --data-dir. Writes that the snapshot lacks are lost.",
		c.restore(c.snapshotFile(), "etcd-"+c.stamp, m.Name, m.PeerURLs),
	).then(afterReset)
}

// reviveMute is the remedy for a member that accepts connections and does not answer, when no other is known.
func (c console) reviveMute(address string) remedy {
	r := advise(muteAdvice, c.logs(address)).
		then("Run doctor on the other members' machines, and start those that are down. With a majority back, etcd goes on, and nothing is lost.")
	if !c.node.listensAt(address) || !c.node.isRestorable() {
		return r.then(lastResort + `This member gives no snapshot, so stop it, and give a copy of its database file, member/snap/db in its --data-dir, to "etcdutl snapshot restore --skip-hash-check".`)
	}
	return slices.Concat(r, c.restoreHere(c.node.databaseFile(), " --skip-hash-check"))
}

// restoreHere makes this node's member the only one, with the data of a file. It keeps the old data beside the new.
func (c console) restoreHere(file, moreFlags string) remedy {
	n, text := c.node, lastResort+"Then, as root, make this member a cluster of its own"
	if n.manifest == "" {
		unit := map[string]string{"k3s": "k3s", "rke2": "rke2-server"}[n.distribution]
		return advise(text+", with the data in "+n.databaseFile()+". Writes that it lacks are lost.",
			chain(sh("systemctl stop %s", unit), sh("cp -a %s %s", n.DataDir, n.DataDir+"-"+c.stamp), sh("%s server --cluster-reset", n.distribution), sh("systemctl start %s", unit)),
		).then("Then join the other servers again, one at a time, each with an empty data folder.")
	}
	// The kubelet would run a copy of the manifest in its own folder, and a rename is safe only within one file system.
	aside := filepath.Join(filepath.Dir(filepath.Dir(n.manifest)), "etcd-"+c.stamp+".yaml")
	member, restored := filepath.Join(n.DataDir, "member"), filepath.Join(n.DataDir, "restored-"+c.stamp)
	return advise(text+", with the data in "+file+". Writes that it lacks are lost.", chain(
		c.restore(file, restored, n.Name, strings.Split(n.PeerURLs, ","))+moreFlags,
		sh("mv %s %s", n.manifest, aside),
		sh("flock %s mv %s %s", n.databaseFile(), member, member+"-"+c.stamp), // etcd holds that lock until it has exited.
		sh("mv %s %s", filepath.Join(restored, "member"), member),
		sh("mv %s %s", aside, n.manifest),
	)).then(afterReset)
}

// restore returns etcdutl's command for a cluster of one member. The new token gives it an ID that the old members reject.
// The revision leaps ahead and counts as compacted, so that Kubernetes' watchers drop what they have cached.
func (c console) restore(file, dataDir, name string, peerURLs []string) string {
	return sh("etcdutl snapshot restore %s --data-dir=%s --name=%s --initial-cluster=%s --initial-advertise-peer-urls=%s --initial-cluster-token=%s",
		file, dataDir, name, name+"="+strings.Join(peerURLs, ","+name+"="), strings.Join(peerURLs, ","), "restored-"+c.stamp,
	) + " --bump-revision=1000000000 --mark-compacted"
}

// renewal is the remedy for a certificate that has expired, or soon will.
func (c console) renewal() remedy {
	switch {
	case c.node.distribution == "kubeadm":
		return advise("On each control-plane node in turn, renew the certificates. Then restart its etcd and its API server.", "kubeadm certs check-expiration", "kubeadm certs renew all")
	case c.node.distribution != "":
		return advise("Restart "+c.node.distribution+" on each server in turn, which renews the certificates that are about to expire.", sh("%s certificate check", c.node.distribution))
	case c.standalone:
		return advise("Renew it where it was issued, and replace its file.")
	default:
		return advise("Renew it. For a credential, update its Secret. For a server's certificate, renew it on its machine, or roll out the control plane.")
	}
}
