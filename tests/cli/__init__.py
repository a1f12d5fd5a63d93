"""Tests of the real dscheckpoint binary."""
