//go:build linux && (amd64 || arm64)

package exec

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/goroce/roce/cmd/internal/exec/control"
)

// FuzzControl plays a process that sends anything to its job. Each line must get one reply, and the job must be left
// with its own devices alone.
func FuzzControl(f *testing.F) {
	for _, lines := range []string{
		`{}`, `{"End":true}`, `{"Start":{"Devices":2,"Loss":0.5}}|{"Start":{}}|{}|{"End":true}`, `{"Start":{"Devices":-1}}`, `{"Start":{"Devices":64}}`,
		`{"Fault":{"Kind":"set","Targets":["rxe0","10.0.0.1"],"Rate":1e6,"Delay":5}}|{"Fault":{"Kind":"clear"}}`,
		`{"Fault":{"Kind":"down"}}|{"Fault":{"Kind":"remove","Targets":["rxe0"]}}|{"Fault":{"Kind":"up","Targets":["rxe0"]}}`,
		`{"Fault":{"Kind":"qp","Targets":["rxe0"],"QPN":1}}|{"Fault":{"Kind":"verb","Verb":"rdma_listen","Errno":"12","Nth":1}}`, `[`, `{"Other":1}`,
	} {
		f.Add(strings.ReplaceAll(lines, "|", "\n"))
	}
	namesAddress := regexp.MustCompile(`(?i)addr|\\u|ſ`)
	f.Fuzz(func(t *testing.T, lines string) {
		if namesAddress.MatchString(lines) || len(lines) > 4096 {
			t.Skip("the devices are to stay on loopback")
		}
		j, err := newJob(Config{Host: control.Host{Addrs: []string{"127.79.0.1"}}}) // where 127.0.0.1 is all, other tests need it
		if err != nil {
			t.Skip(err)
		}
		defer j.close()
		var replies bytes.Buffer
		j.outermost.ServeControl(struct {
			io.Reader
			io.Writer
		}{strings.NewReader(lines + "\n"), &replies}, os.Getpid())
		decoder := json.NewDecoder(&replies)
		for range strings.Lines(lines + "\n") {
			if err := decoder.Decode(new(control.Reply)); err != nil {
				t.Fatal(err)
			}
		}
		if j.devices[0] == nil || [control.MaxDevices - 1]*device(j.devices[1:]) != [control.MaxDevices - 1]*device{} {
			t.Errorf("the devices are %v", j.devices)
		}
	})
}
