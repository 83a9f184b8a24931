package main

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
)

// profiler writes profiles of measured sections. The zero value writes none.
type profiler struct{ cpuDir, memDir string }

func (p *profiler) register(flags *flag.FlagSet) {
	flags.StringVar(&p.cpuDir, "cpuprofile", "", "write NAME.cpu.prof for each of the pool's measurements to this `directory`")
	flags.Func("memprofile", "write NAME.base.prof and NAME.mem.prof (allocation and heap; use pprof's -base) and "+
		"NAME.goroutines.prof to this `directory`; it distorts all figures", func(dir string) error {
		p.memDir, runtime.MemProfileRate = dir, 512
		return nil
	})
}

// around profiles section.
func (p profiler) around(name string, section func() error) (err error) {
	if p.memDir != "" {
		if err := p.snapshot("heap", name+".base.prof"); err != nil {
			return err
		}
		defer func() {
			err = errors.Join(err, p.snapshot("heap", name+".mem.prof"), p.snapshot("goroutine", name+".goroutines.prof"))
		}()
	}
	if p.cpuDir == "" {
		return section()
	}
	return writeFile(p.cpuDir, name+".cpu.prof", func(file *os.File) error {
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
		return section()
	})
}

func (p profiler) snapshot(kind, name string) error {
	for range 3 { // A heap profile lags by up to two collections.
		runtime.GC()
	}
	return writeFile(p.memDir, name, func(file *os.File) error { return pprof.Lookup(kind).WriteTo(file, 0) })
}

func writeFile(dir, name string, write func(*os.File) error) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	file, err := os.Create(filepath.Clean(filepath.Join(dir, name)))
	if err != nil {
		return err
	}
	return errors.Join(write(file), file.Close())
}
