// Package released tests that this tree and the last release can talk to each other. It
// builds one program, peer, against each, and so needs the repository's history.
package released
