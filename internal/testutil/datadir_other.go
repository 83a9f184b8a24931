//go:build !linux

package testutil

// dataParent returns "", for the usual temporary folder.
func dataParent() string { return "" }
