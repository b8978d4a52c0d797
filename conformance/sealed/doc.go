// Package sealed tests devices that encrypt: what they carry, whom they trust, and what an attacker
// on the wire can do to them.
package sealed
