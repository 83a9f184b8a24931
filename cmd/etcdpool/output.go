package main

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"
)

// format is the value of --output. The empty one is for people.
type format string

func (f *format) addFlag(command *cobra.Command) {
	command.Flags().StringVarP((*string)(f), "output", "o", "", "Print json or yaml in place of text")
	completeFlag(command, "output", "json", "yaml")
}

func (f *format) check() error {
	if *f != "" && *f != "json" && *f != "yaml" {
		return fmt.Errorf("unknown --output %q: it is json or yaml", *f)
	}
	return nil
}

func encode[T fleetSummary | doctorReport](out *bytes.Buffer, f format, document T) error {
	data, err := json.MarshalIndent(document, "", "  ")
	data = append(data, '\n')
	if err == nil && f == "yaml" {
		data, err = yaml.JSONToYAML(data)
	}
	out.Write(data)
	return err
}
