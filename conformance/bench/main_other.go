//go:build !linux

package main

import "log"

func main() { log.Fatal("the baselines need Linux's UDP offloads") }
