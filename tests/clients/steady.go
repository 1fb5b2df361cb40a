// A long-lived app on etcd's own Go client. tests/e2e/lab/steady.rs describes what it does and prints.
//
//	steady DEADLINE_SECONDS URL...
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/clientv3"
	"go.etcd.io/etcd/pkg/transport"
	"google.golang.org/grpc"
)

const (
	prefix       = "steady/go/"
	leaseSeconds = 60
)

type line map[string]interface{}

type app struct {
	client   *clientv3.Client
	deadline time.Duration
	lease    clientv3.LeaseID
	large    string
	calls    int64
}

func main() {
	deadline, err := time.ParseDuration(os.Args[1] + "s")
	check(err)
	a := &app{client: connect(os.Args[2:], deadline), deadline: deadline, large: largeValue()}
	insist(a.holdLease)
	go a.watch("everything", "\x00", clientv3.WithFromKey())
	go a.watch("marker", "steady/marker")
	go a.every(time.Second, "large", a.putOrGet("large", a.large))
	go a.every(time.Second, "renewal", a.renew)
	a.every(200*time.Millisecond, "small", a.putOrGet("small", "v"))
}

func connect(urls []string, deadline time.Duration) *clientv3.Client {
	config := clientv3.Config{
		Endpoints: urls,
		// gRPC also gives up on data that is unacknowledged for this long, so a shorter time would end
		// connections in an outage with any TLS.
		DialKeepAliveTime:    10 * time.Second,
		DialKeepAliveTimeout: deadline,
		// Otherwise the pause before a reconnection could outlast the next fault.
		DialOptions: []grpc.DialOption{grpc.WithBackoffMaxDelay(time.Second)},
	}
	if strings.HasPrefix(urls[0], "https") {
		files := transport.TLSInfo{CertFile: "tls/tls.crt", KeyFile: "tls/tls.key", TrustedCAFile: "tls/ca.crt"}
		tls, err := files.ClientConfig()
		check(err)
		config.TLS = tls
	}
	client, err := clientv3.New(config)
	check(err)
	return client
}

// On a busy machine, an election can fail a call before any fault has begun.
func insist(action func() error) {
	for attempt := 0; attempt < 5; attempt++ {
		if action() == nil {
			return
		}
		time.Sleep(time.Second)
	}
	check(action())
}

func (a *app) holdLease() error {
	lease, err := a.client.Grant(context.Background(), leaseSeconds)
	if err != nil {
		return err
	}
	a.lease = lease.ID
	if _, err = a.client.Put(context.Background(), prefix+"leased", "v", clientv3.WithLease(a.lease)); err != nil {
		return err
	}
	renewals, err := a.client.KeepAlive(context.Background(), a.lease)
	if err != nil {
		return err
	}
	go func() {
		for range renewals {
		}
		report(line{"is": "end", "name": "lease", "error": "the client gave the lease up"})
	}()
	return nil
}

// KeepAlive renews only three times in a lease's life, which is too seldom to show that renewals get through.
func (a *app) renew(ctx context.Context, _ int) error {
	_, err := a.client.KeepAliveOnce(ctx, a.lease)
	return err
}

// The client resumes a watch by itself after most errors. Any other end is reported, and a new watch goes on from there.
func (a *app) watch(name, key string, options ...clientv3.OpOption) {
	var seen int64
	for {
		reason := "closed"
		for reply := range a.client.Watch(context.Background(), key, append(options, clientv3.WithRev(seen+1))...) {
			if reply.Err() != nil {
				reason = reply.Err().Error()
			}
			for _, event := range reply.Events {
				seen = event.Kv.ModRevision
				report(line{"is": "event", "name": name, "revision": seen, "version": event.Kv.Version})
			}
		}
		report(line{"is": "end", "name": name, "error": reason})
		time.Sleep(200 * time.Millisecond)
	}
}

func (a *app) putOrGet(key, value string) func(context.Context, int) error {
	return func(ctx context.Context, turn int) error {
		if turn%2 == 0 {
			_, err := a.client.Put(ctx, prefix+key, value)
			return err
		}
		reply, err := a.client.Get(ctx, prefix+key)
		if err == nil && len(reply.Kvs) > 0 && string(reply.Kvs[0].Value) != value {
			return errors.New("the value is damaged")
		}
		return err
	}
}

// A call does not wait for the one before it, as in a server that has requests of its own to answer.
func (a *app) every(period time.Duration, name string, call func(context.Context, int) error) {
	for turn := 0; ; turn++ {
		go func(turn int) {
			number := atomic.AddInt64(&a.calls, 1)
			report(line{"is": "call", "name": name, "number": number})
			ctx, cancel := context.WithTimeout(context.Background(), a.deadline)
			defer cancel()
			result := line{"is": "result", "name": name, "number": number}
			if err := call(ctx, turn); err != nil {
				result["error"] = err.Error()
			}
			report(result)
		}(turn)
		time.Sleep(period)
	}
}

// It has no period, so that a misplaced piece shows.
func largeValue() string {
	var value strings.Builder
	for n := 0; n < 12800; n++ {
		fmt.Fprintf(&value, "%08d", n)
	}
	return value.String()
}

func report(fields line) {
	fields["at"] = float64(time.Now().UnixMicro()) / 1e6
	check(json.NewEncoder(os.Stdout).Encode(fields))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
