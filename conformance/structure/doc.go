// Package structure tests the shape of the module: which way its imports point,
// and what a program that uses it has to link.
package structure
