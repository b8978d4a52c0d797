// Package links measures how much of a link's rate is put to use, on simulated networks
// in virtual time. It has only tests. They take a few cases with one seed by default, and
// all of them with
//
//	go test ./conformance/links -v -timeout 1h -links.seeds=3
//
// which prints the tables in docs/internals/links.md.
package links
