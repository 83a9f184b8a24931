package main

import (
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"strings"
	"unicode"
)

// This file reads lists as people type and paste them.

// quotes are what a list or a value keeps from an env file, from JSON or from a chat.
const quotes = `"'“”‘’`

// splitList splits text at commas, semicolons, spaces and quotes.
func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(",;"+quotes, r) })
}

// splitPaths splits text at commas only, since a path may have spaces in it.
func splitPaths(text string) (paths []string) {
	for path := range strings.SplitSeq(text, ",") {
		if path = unquote(path); path != "" {
			paths = append(paths, path)
		}
	}
	return paths
}

func unquote(text string) string { return strings.Trim(strings.TrimSpace(text), quotes) }

// splitEndpoints returns the addresses in text, each with a port and with any scheme in lower case. It leaves what it does
// not understand for rule.validate to refuse.
func splitEndpoints(text string) (endpoints []string) {
	for _, address := range splitList(text) {
		if address == "[" || address == "]" { // They are around a JSON list.
			continue
		}
		var prefix string
		if scheme, rest, found := strings.Cut(address, "://"); found {
			prefix, address = strings.ToLower(scheme)+"://", rest
		}
		endpoints = append(endpoints, prefix+withPort(strings.TrimRight(address, "/")))
	}
	return endpoints
}

// withPort gives a bare host etcd's client port.
func withPort(address string) string {
	host := strings.Trim(address, "[]")
	if _, err := netip.ParseAddr(host); err == nil || !strings.ContainsAny(address, ":/") && strings.ContainsFunc(address, unicode.IsLetter) {
		return net.JoinHostPort(host, "2379")
	}
	return address
}

// listFlag is a flag that takes a list, and may be repeated. pflag's own reads CSV, which refuses most quotes.
type listFlag struct {
	list  *[]string
	split func(string) []string
}

func (l listFlag) Set(text string) error {
	*l.list = append(*l.list, l.split(text)...)
	return nil
}

func (l listFlag) String() string { return "[" + strings.Join(*l.list, ",") + "]" }
func (listFlag) Type() string     { return "stringSlice" }

// endpointList is the endpoints of a rule. A file may give them as a list, or as one string.
type endpointList []string

func (l *endpointList) UnmarshalJSON(data []byte) error {
	texts := []string{""}
	if json.Unmarshal(data, &texts[0]) != nil {
		if err := json.Unmarshal(data, &texts); err != nil {
			return err
		}
	}
	if *l = splitEndpoints(strings.Join(texts, ",")); len(*l) == 0 {
		return errors.New("endpoints has no address")
	}
	return nil
}
