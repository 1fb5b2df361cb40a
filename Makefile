# ETCD_BIN: a directory with the etcd and etcdctl to test against; by default the distribution's.
# TESTS: run only the tests whose names hold this text.
# SIDECAR_BIN: an etcd-sidecar for the end-to-end tests to run, in place of the one that cargo builds.
# SEEDS: the seeds that `make soak` runs, such as 7 or 1-20,35.
export ETCD_BIN SIDECAR_BIN
TESTS ?=
SEEDS ?= 1-64

SCRIPTS := $(CURDIR)/tests/scripts
DEMO_PACKAGES := build-essential etcd-server etcd-client iptables iproute2 curl openssl
GO_PACKAGES := golang-go golang-etcd-server-dev
TEST_PACKAGES := $(DEMO_PACKAGES) nftables prometheus tcpdump strace dnsmasq-base python3-etcd python3-etcd3 python3-etcd3gw \
  $(GO_PACKAGES)
SHELL_SCRIPTS = $(shell git grep -lE '^\#!/usr/bin/env (ba)?sh$$')

# etcd 3.6 dropped the v2 store, so there its tests stay ignored. The shell decides, once etcd is installed.
V2_STORE_TESTS = $$($(or $(ETCD_BIN),/usr/bin)/etcd --help 2>&1 | grep -q -e --enable-v2 && echo --include-ignored --skip differential::soak)

# Builds as the user, and runs the tests behind the given script.
e2e = cargo test --locked --test e2e --config 'target."cfg(unix)".runner = ["$(SCRIPTS)/$(1)"]' --

.PHONY: bench bench-check demo demo-shell dist soak test test-e2e test-arm64 test-ktls test-patroni test-dashboard test-install test-kubernetes lint

demo demo-shell:
	@$(SCRIPTS)/install-packages $(DEMO_PACKAGES)
	cargo build --locked
	@cargo run --quiet --locked --config 'target."cfg(unix)".runner = ["$(SCRIPTS)/isolate", "$(CURDIR)/tests/demo/demo", "$@"]'

test:
	@$(SCRIPTS)/install-packages $(TEST_PACKAGES)
	cargo test --locked --lib -- $(TESTS)
	@$(MAKE) --no-print-directory test-e2e

# BENCH: options for bench/run.
bench:
	bench/run $(BENCH)

bench-check:
	bench/run --check

dist:
	deploy/dist

# The tests mostly wait, so more of them run at once than there are cores. The differential
# seeds keep the cores busy, which would upset the tests that measure time, so they run afterwards.
test-e2e:
	@$(SCRIPTS)/install-packages $(TEST_PACKAGES)
	$(call e2e,isolate) --test-threads 6 --skip ktls:: --skip patroni:: $(V2_STORE_TESTS) $(or $(TESTS),--skip differential::seed)
	$(if $(TESTS),,$(call e2e,isolate) --test-threads 4 --show-output differential::seed)

soak:
	@$(SCRIPTS)/install-packages $(TEST_PACKAGES)
	SEEDS='$(SEEDS)' $(call e2e,isolate) --ignored --nocapture differential::soak

test-ktls:
	@$(SCRIPTS)/install-packages $(TEST_PACKAGES)
	$(call e2e,with-ktls) --test-threads 1 ktls::$(TESTS)

test-patroni:
	@$(SCRIPTS)/install-packages $(TEST_PACKAGES) patroni postgresql tini
	$(call e2e,isolate) patroni::

test-arm64:
	$(SCRIPTS)/check-arm64

test-dashboard:
	$(SCRIPTS)/check-dashboard

test-install:
	$(SCRIPTS)/check-install

test-kubernetes:
	tests/kubernetes/run

lint:
	@$(SCRIPTS)/install-packages build-essential shellcheck $(GO_PACKAGES)
	set -e; for crate in . bench tests/fuzz; do \
	  cargo fmt --check --manifest-path $$crate/Cargo.toml; \
	  cargo clippy --locked --manifest-path $$crate/Cargo.toml --target-dir target --all-targets -- -D warnings; \
	done
	shellcheck $(SHELL_SCRIPTS)
	$(SCRIPTS)/check-clients
	$(SCRIPTS)/check-licences
