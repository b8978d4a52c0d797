// Package files tests roce serve, get and put as real processes, on loopback.
package files
