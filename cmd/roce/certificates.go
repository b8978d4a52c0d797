package main

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
)

// certificateFlags name the PEM files of a device that tells its peers apart.
type certificateFlags struct{ cert, key, ca string }

func (f *certificateFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.cert, "cert", "", "encrypt, and show the chain of certificates in `FILE`")
	cmd.Flags().StringVar(&f.key, "cert-key", "", "the `FILE` with its private key (default: that of --cert)")
	cmd.Flags().StringVar(&f.ca, "ca", "", "trust only peers with a certificate from an authority in `FILE`")
	cmd.MarkFlagsRequiredTogether("cert", "ca")
	cmd.MarkFlagsMutuallyExclusive("key-file", "cert")
}

// load returns nil if no certificate is given.
func (f *certificateFlags) load(cmd *cobra.Command) (*tls.Config, error) {
	// An empty name, as from a variable that is not set, must not turn encryption off.
	if f.key == "" && !cmd.Flags().Changed("cert") {
		return nil, nil
	}
	if f.cert == "" || f.ca == "" {
		return nil, errors.New("--cert and --ca must each name a file")
	}
	chain, chainErr := readPEM(f.cert)
	key, keyErr := chain, chainErr // since a pipe can be read only once
	if f.key != "" {
		key, keyErr = readPEM(f.key)
	}
	authorities, caErr := readPEM(f.ca)
	if err := cmp.Or(chainErr, keyErr, caErr); err != nil {
		return nil, err
	}
	cert, err := tls.X509KeyPair(chain, key)
	if err != nil && bytes.Contains(key, []byte("ENCRYPTED")) {
		return nil, fmt.Errorf("the key in %s has a passphrase; make a copy without it with: openssl pkey -in FILE -out COPY", cmp.Or(f.key, f.cert))
	} else if err != nil {
		return nil, fmt.Errorf("--cert and --cert-key must be PEM files in UTF-8 that belong together: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("--ca: %s has no certificate in PEM, or is not in UTF-8", f.ca)
	}
	return &tls.Config{Certificates: []tls.Certificate{cert}, RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert}, nil
}

// readPEM drops a byte order mark, behind which the first block would be skipped.
func readPEM(name string) ([]byte, error) {
	text, err := os.ReadFile(name)
	return bytes.ReplaceAll(text, []byte("\ufeff"), nil), err
}
