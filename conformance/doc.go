// Package conformance holds tests only. A scripted peer plays timelines of
// packets against the real engine, in virtual time; docs/internals/conformance.md says
// what they cover and how to add one.
package conformance
