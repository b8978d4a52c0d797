//go:build unix

package files

import (
	"bufio"
	"bytes"
	"context"
	"crypto/ed25519"
	crand "crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

var large = flag.Bool("large", false, "also copy a file of 3 GiB, which takes 6 GiB of disk")

var roce string

func TestMain(m *testing.M) {
	folder := must(os.MkdirTemp("", "roce-files-test"))
	defer os.RemoveAll(folder)
	roce = filepath.Join(folder, "roce")
	if out, err := exec.Command("env", "CGO_ENABLED=0", "go", "build", "-o", roce, "github.com/goroce/roce/cmd/roce").CombinedOutput(); err != nil {
		panic(fmt.Sprint(err, string(out)))
	}
	m.Run()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func command(t *testing.T, dir string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute) // only to end one that hangs
	t.Cleanup(cancel)
	if args[0] == "get" || args[0] == "put" {
		args = append(args, "--bind", "127.0.0.1:0")
	}
	cmd := exec.CommandContext(ctx, roce, args...)
	cmd.Dir = dir
	return cmd
}

// want runs roce in a folder. It must succeed, or with a cause fail and name that.
func want(t *testing.T, dir, cause string, args ...string) string {
	t.Helper()
	out, err := command(t, dir, args...).CombinedOutput()
	if (err != nil) != (cause != "") || !strings.Contains(string(out), cause) {
		t.Errorf("roce %q: %v: %s; want %q", args, err, out, cause)
	}
	return string(out)
}

type server struct {
	*exec.Cmd
	dir, addr string
}

func serve(t *testing.T, flags ...string) server {
	dir := filepath.Join(t.TempDir(), "served")
	must(0, os.Mkdir(dir, 0o755))
	cmd := command(t, dir, append([]string{"serve", "--bind", "127.0.0.1:0", "."}, flags...)...)
	printed := bufio.NewReader(must(cmd.StdoutPipe()))
	must(0, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // its context has ended by then
	words := strings.Fields(must(printed.ReadString('\n')))
	return server{cmd, dir, words[len(words)-1]}
}

func write(dir, name string, size int) []byte {
	data := make([]byte, size)
	must(rand.NewChaCha8([32]byte{byte(size)}).Read(data))
	must(0, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	return data
}

func wantFile(t *testing.T, dir, name string, data []byte) {
	t.Helper()
	if got, err := os.ReadFile(filepath.Join(dir, name)); err != nil || !bytes.Equal(got, data) {
		t.Errorf("%s has %d bytes, and not the right %d: %v", name, len(got), len(data), err)
	}
}

func TestThereAndBack(t *testing.T) {
	here, key := t.TempDir(), filepath.Join(t.TempDir(), "key")
	want(t, here, "", "keygen", key)
	want(t, here, "file exists", "keygen", key)
	if mode := must(os.Stat(key)).Mode(); mode != 0o600 {
		t.Errorf("the key has mode %v", mode)
	}
	a, b := serve(t, "--writable", "--key-file", key), serve(t, "--writable", "--key-file", key)
	for name, size := range map[string]int{"empty": 0, "two  words": 1, "été/à/ü": 9<<20 + 1, "a..b": 5, "x/../y": 6} {
		data := write(here, "source", size)
		want(t, here, "", "put", "--key-file", key, a.addr+","+b.addr, "source", name)
		wantFile(t, a.dir, name, data)
		wantFile(t, b.dir, name, data)
		for _, servers := range []string{a.addr, a.addr + ", " + b.addr} {
			var result struct{ Bytes int }
			must(0, json.Unmarshal([]byte(want(t, here, "", "get", "--json", "--key-file", key, servers, name)), &result))
			if wantFile(t, here, filepath.Base(name), data); result.Bytes != size {
				t.Errorf("%q: it reports %d bytes", name, result.Bytes)
			}
		}
	}
	must(0, a.Process.Kill())
	want(t, here, "", "get", "--key-file", key, a.addr+",[::1]:1,"+b.addr, "a..b", "again")
	wantFile(t, b.dir, "a..b", must(os.ReadFile(filepath.Join(here, "again"))))
	want(t, here, "encrypt", "get", b.addr, "a..b")
}

func TestWhatIsRefused(t *testing.T) {
	here, s, readOnly := t.TempDir(), serve(t, "--writable"), serve(t)
	secret := write(filepath.Dir(s.dir), "secret", 10)
	write(here, "file", 20)
	must(0, os.WriteFile(filepath.Join(s.dir, "kept"), nil, 0o444))
	must(0, os.Symlink("..", filepath.Join(s.dir, "up")))
	must(0, syscall.Mkfifo(filepath.Join(s.dir, "pipe"), 0o600))
	for _, name := range []string{"../secret", "up/secret", filepath.Join(filepath.Dir(s.dir), "secret")} {
		want(t, here, "denied", "get", s.addr, name)
		want(t, here, "denied", "put", s.addr, "file", name)
	}
	wantFile(t, s.dir, "../secret", secret)
	want(t, here, "nothing is published", "get", s.addr, "pipe")
	want(t, here, "not a regular file", "put", s.addr, "file", "pipe")
	want(t, here, "not a regular file", "put", s.addr, ".")
	want(t, here, "not a regular file", "get", s.addr, "kept", "/dev/stdout")
	want(t, here, "is read-only", "put", s.addr, "file", "kept")
	want(t, here, "not a directory", "get", s.addr, "file", "none/")
	want(t, here, "read-only", "put", s.addr+","+readOnly.addr, "file")
	want(t, here, "nothing is published", "get", s.addr, "file", "other")
	want(t, here, "must each name a file", "put", "--cert", "", "--ca", "", s.addr, "file")
	want(t, here, "--cleartext", "serve", "--bind", "192.0.2.1", ".")
	if left := must(os.ReadDir(here)); len(left) != 1 {
		t.Errorf("the failures have left %v", left)
	}
}

func TestCertificates(t *testing.T) {
	dir := t.TempDir()
	newNode := func(name string) []string {
		public, private, _ := ed25519.GenerateKey(nil)
		template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
		text := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(crand.Reader, template, template, public, private))})) +
			string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(private))}))
		asOnWindows := "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")
		must(0, os.WriteFile(filepath.Join(dir, name), []byte(asOnWindows), 0o600))
		return []string{"--cert", filepath.Join(dir, name), "--ca", filepath.Join(dir, "known")}
	}
	known, stranger := newNode("known"), newNode("stranger")
	s := serve(t, known...)
	data := write(s.dir, "file", 100)
	want(t, dir, "encrypt", append([]string{"get", s.addr, "file"}, stranger...)...)
	want(t, dir, "", append([]string{"get", s.addr, "file"}, known...)...)
	wantFile(t, dir, "file", data)

	locked := pem.EncodeToMemory(&pem.Block{Type: "ENCRYPTED PRIVATE KEY", Bytes: data})
	must(0, os.WriteFile(filepath.Join(dir, "locked"), locked, 0o600))
	want(t, dir, "has a passphrase", append([]string{"get", "--cert-key", "locked", s.addr, "file"}, known...)...)

	piped := command(t, dir, "get", "--cert", "/dev/stdin", "--ca", "known", s.addr, "file")
	piped.Stdin = bytes.NewReader(must(os.ReadFile(filepath.Join(dir, "known"))))
	if out, err := piped.CombinedOutput(); err != nil {
		t.Errorf("with the certificate and its key in a pipe: %v: %s", err, out)
	}
}

func sparse(dir, name string, size int64) *os.File {
	f := must(os.Create(filepath.Join(dir, name)))
	must(0, f.Truncate(size))
	return f
}

func TestAnInterruptedCopyHarmsNothing(t *testing.T) {
	parts := func(dir string) int { return len(must(filepath.Glob(filepath.Join(dir, ".roce-part-*")))) }
	for _, verb := range []string{"get", "put"} {
		for _, end := range []string{"interrupt", "kill", "interrupt the server", "kill the server"} {
			t.Run(verb+" and "+end, func(t *testing.T) {
				here, s := t.TempDir(), serve(t, "--writable")
				from, to := s.dir, here
				if verb == "put" {
					from, to = to, from
				}
				must(0, sparse(from, "file", 1<<40).Close())
				old, client := write(to, "file", 100), command(t, here, verb, s.addr, "file")
				must(0, client.Start())
				for parts(to) == 0 {
					time.Sleep(time.Millisecond)
				}
				victim, signal := client, syscall.SIGINT
				if strings.HasSuffix(end, "server") {
					victim = s.Cmd
				}
				if strings.HasPrefix(end, "kill") {
					signal = syscall.SIGKILL
				}
				must(0, victim.Process.Signal(signal))
				if client.Wait() == nil || end == "interrupt" && client.ProcessState.ExitCode() != 130 {
					t.Errorf("the client has ended as %v", client.ProcessState)
				}
				_ = s.Process.Signal(syscall.SIGTERM) // it may have ended
				_ = s.Wait()
				writerWasKilled := signal == syscall.SIGKILL && (victim == client) == (verb == "get")
				if wantFile(t, to, "file", old); parts(to) > 0 && !writerWasKilled {
					t.Error("a temporary file is left")
				}
			})
		}
	}
}

func TestThreeGiB(t *testing.T) {
	if !*large {
		t.Skip("needs -large")
	}
	const size = 3<<30 + 5
	here, s := t.TempDir(), serve(t, "--writable")
	f := sparse(here, "file", size)
	for at := int64(size - 16); at >= 0; at -= 1_000_003 {
		must(f.WriteAt(fmt.Appendf(nil, "%16d", at), at))
	}
	must(0, f.Close())
	want(t, here, "", "put", s.addr, "file")
	want(t, here, "", "get", s.addr, "file", "back")
	must(0, exec.Command("cmp", filepath.Join(here, "file"), filepath.Join(here, "back")).Run())
}

func TestGetIntoAWorkingDirectoryThatIsClosed(t *testing.T) {
	here := must(os.MkdirTemp(filepath.Dir(roce), "closed"))
	defer os.Remove(here)
	cmd := exec.CommandContext(t.Context(), "sh", "-c", `chmod 0 . && exec "$0" get --bind 127.0.0.1:0 "$1" file`, roce, serve(t).addr)
	if cmd.Dir = here; os.Geteuid() == 0 { // to whom no directory is closed
		const nobody = 65534
		must(0, errors.Join(os.Chmod(filepath.Dir(roce), 0o755), os.Chmod(roce, 0o755), os.Chown(here, nobody, nobody)))
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), "roce get: open .: permission denied") {
		t.Errorf("%v: %s", err, out)
	}
}
