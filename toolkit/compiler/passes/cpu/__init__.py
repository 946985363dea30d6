"""Forms of convolutions that suit only a CPU."""
