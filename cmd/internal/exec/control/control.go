// Package control is how a process within a job talks to the job's supervisor: to start a host, to bring about a
// fault, or to ask what there is. Each request and each reply is a line of JSON.
//
// The connection comes from opening [Path], which only the supervisor knows. So nothing outside the job can reach
// it. A request is not trusted.
package control

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/faults"
	"github.com/goroce/roce/cmd/internal/exec/status"
	"github.com/goroce/roce/packet"
)

// Path is the file that a process opens to reach its supervisor.
const Path = "/dev/roce-exec"

// The limits of what can be asked for.
const (
	MaxDevices = 64
	MaxDelay   = time.Minute
	MinRate    = 8000

	longestRequest = 16 << 10
)

// A Request has one of its fields set. With none, it asks for all devices of the job.
type Request struct {
	Start *Host  `json:",omitempty"` // the caller's descendants become a new host, for as long as the connection lasts
	End   bool   `json:",omitempty"` // ends that host, and asks for its devices' last counters
	Fault *Fault `json:",omitempty"`
}

// A Reply answers a request.
type Reply struct {
	Err     string          `json:",omitempty"`
	Devices []status.Device `json:",omitempty"`
}

// A Host says what devices a host has.
type Host struct {
	Devices int      // how many; 0 for one, or one for each address
	Addrs   []string // of the first ones; the rest get free loopback addresses
	Settings
}

// Settings change an impairment. Those that are nil leave it as it is.
type Settings struct {
	Loss, Reorder, Duplicate, Rate *float64       `json:",omitempty"`
	Delay                          *time.Duration `json:",omitempty"`
}

// Check returns an error unless each setting is within its limits.
func (s *Settings) Check() error {
	var i faults.Impairment
	switch s.Apply(&i); {
	case min(i.Loss, i.Reorder, i.Duplicate) < 0 || max(i.Loss, i.Reorder, i.Duplicate) > 1:
		return errors.New("a share is outside 0% to 100%")
	case i.Delay < 0 || i.Delay > MaxDelay:
		return fmt.Errorf("--delay %v is outside 0 to %v", i.Delay, MaxDelay)
	case i.Rate != 0 && i.Rate < MinRate:
		return fmt.Errorf("--rate is %g bit/s, below the least of %dkbit", i.Rate, MinRate/1000)
	}
	return nil
}

// Apply makes the changes.
func (s *Settings) Apply(to *faults.Impairment) {
	set(&to.Loss, s.Loss)
	set(&to.Reorder, s.Reorder)
	set(&to.Duplicate, s.Duplicate)
	set(&to.Rate, s.Rate)
	set(&to.Delay, s.Delay)
}

func set[T any](to, from *T) {
	if from != nil {
		*to = *from
	}
}

// A Kind is what a fault does. Each is a subcommand of "roce fault", whose help explains it.
type Kind string

// The kinds.
const (
	Set       Kind = "set"
	Clear     Kind = "clear"
	Partition Kind = "partition"
	Heal      Kind = "heal"
	Down      Kind = "down"
	Up        Kind = "up"
	Remove    Kind = "remove"
	FailQP    Kind = "qp"
	FailVerb  Kind = "verb"
)

// A Fault is something that is to go wrong, or right again.
type Fault struct {
	Kind    Kind
	Targets []string // devices' names, or IP addresses
	Settings

	QPN         *packet.QPN `json:",omitempty"` // nil for all of the device's
	Verb, Errno string      `json:",omitempty"`
	Nth         int         `json:",omitempty"`
}

// Serve answers the requests on a connection until it ends, or one of them cannot be read.
func Serve(conn io.ReadWriter, answer func(*Request) ([]status.Device, error)) {
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, longestRequest)
	for lines.Scan() {
		var request Request
		var reply Reply
		decoder := json.NewDecoder(bytes.NewReader(lines.Bytes()))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(&request)
		if err != nil {
			err = fmt.Errorf("the job's roce exec does not understand this roce; use one version of it: %w", err)
		} else {
			reply.Devices, err = answer(&request)
		}
		if err != nil {
			reply.Err = err.Error()
		}
		if json.NewEncoder(conn).Encode(&reply) != nil {
			return
		}
	}
}

// ErrNoJob is why Dial fails outside a job.
var ErrNoJob = errors.New("this works only within a job, so run it from a program or script under roce exec")

// A Client is a connection to the supervisor. It is not safe for concurrent use.
type Client struct{ conn *os.File }

// Dial connects to the supervisor of this process.
func Dial() (*Client, error) {
	conn, err := os.OpenFile(Path, os.O_RDWR, 0)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return nil, ErrNoJob
	case err != nil:
		return nil, fmt.Errorf("only the user who has started the job can control it: %w", err)
	}
	return &Client{conn}, nil
}

// Ask returns once the supervisor has carried out a request.
func (c *Client) Ask(request Request) ([]status.Device, error) {
	line, err := json.Marshal(&request)
	if err == nil && len(line) >= longestRequest {
		return nil, fmt.Errorf("the arguments are longer than %d bytes", longestRequest)
	}
	if err == nil {
		_, err = c.conn.Write(append(line, '\n'))
	}
	var reply Reply
	if err == nil {
		err = json.NewDecoder(c.conn).Decode(&reply)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("the job's roce exec does not answer: %w", err)
	case reply.Err != "":
		return nil, errors.New(reply.Err)
	}
	return reply.Devices, nil
}

// Close ends the connection.
func (c *Client) Close() error { return c.conn.Close() }
