// The app of the sick-member workload, on etcd's own Go client: 50 calls a second, reads and writes in turn, each
// with a deadline of 1 s. As a call ends, it prints the call's number, when it was due in Unix milliseconds, and
// "ok" or "lost".
//
//	steady URL...
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"go.etcd.io/etcd/clientv3"
	"go.etcd.io/etcd/pkg/transport"
)

const (
	period   = 20 * time.Millisecond
	deadline = time.Second
)

func main() {
	client := connect(os.Args[1:])
	start := time.Now()
	// The schedule is fixed, so every peer is given the same number of calls on a busy machine too.
	for number := 0; ; number++ {
		due := start.Add(time.Duration(number) * period)
		time.Sleep(time.Until(due))
		go func(number int) {
			outcome := "ok"
			if call(client, number) != nil {
				outcome = "lost"
			}
			fmt.Println(number, due.UnixMilli(), outcome)
		}(number)
	}
}

func connect(urls []string) *clientv3.Client {
	// The keep-alive settings are kube-apiserver's.
	config := clientv3.Config{Endpoints: urls, DialKeepAliveTime: 30 * time.Second, DialKeepAliveTimeout: 10 * time.Second}
	if strings.HasPrefix(urls[0], "https") {
		tls, err := transport.TLSInfo{CertFile: "app.crt", KeyFile: "app.key", TrustedCAFile: "ca.crt"}.ClientConfig()
		check(err)
		config.TLS = tls
	}
	client, err := clientv3.New(config)
	check(err)
	return client
}

func call(client *clientv3.Client, number int) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), deadline)
	defer cancel()
	if number%2 == 0 {
		_, err = client.Get(ctx, "steady")
	} else {
		_, err = client.Put(ctx, "steady", "v")
	}
	return err
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
