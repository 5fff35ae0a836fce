// Benchmarks the Go SDK beside rueidis and go-redis, each with its client-side cache. Run it with scripts/bench.
package main

import (
	"flag"
	"fmt"
	"log"
	"slices"
	"strings"
	"time"

	"github.com/tenantcache/tenantcache/clients/go/internal/fleet"
)

var (
	rounds     = flag.Int("rounds", 5, "how many times to run each contender")
	length     = flag.Duration("time", time.Second, "how long each comparison lasts; an operation's run is an eighth of it")
	rowFilter  = flag.String("row", "", "run only the rows whose title contains this text, such as Fleet")
	peerFilter = flag.String("peer", "", "run only the peers whose name contains this text; with none, tenantcache runs alone")
	keyCount   = flag.Int("keys", 100_000, "the number of keys of all tenants together")
	loadCore   = flag.String("load-core", "0", "the core for the clients")
	serverCore = flag.String("server-core", "1", "the core for tenantcache and Redis")
	profile    = flag.String("cpuprofile", "", "write a profile of the SDK's last run in the fleet to this file")
	isWorker   = flag.Bool("worker", false, "run the jobs on stdin (for the benchmark's own use)")
)

// A shape is a deployment. The peers have the same instances and tenants, on one Redis.
type shape struct{ ReplicaCount, TenantCount, InstanceCount int }

var (
	fleetShape  = shape{ReplicaCount: 3, TenantCount: 100, InstanceCount: 4}
	singleShape = shape{ReplicaCount: 1, TenantCount: 1, InstanceCount: 1}
)

func main() {
	flag.Parse()
	if *rounds < 1 || *length <= 0 || *keyCount < fleetShape.TenantCount || *keyCount > maxKeyCount {
		log.Fatalf("-rounds and -time must be above zero and -keys from %d to %d, not %d, %v and %d",
			fleetShape.TenantCount, maxKeyCount, *rounds, *length, *keyCount)
	}
	// A worker has the same arguments, so an index means the same there.
	rows = slices.DeleteFunc(rows, func(r row) bool { return !strings.Contains(r.title, *rowFilter) })
	operations = slices.DeleteFunc(operations, func(o operation) bool { return !strings.Contains(o.name, *rowFilter) })
	if len(rows)+len(operations) == 0 {
		log.Fatalf("no row's title contains -row %q", *rowFilter)
	}
	peers := slices.DeleteFunc(contenders[1:], func(c contender) bool { return !strings.Contains(c.name, *peerFilter) })
	contenders = contenders[:1+len(peers)]

	run := runBenchmark
	if *isWorker {
		run = serveJobs
	}
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func runBenchmark() error {
	samples := map[shape][][]sample{}
	for _, row := range rows {
		if samples[row.shape] != nil {
			continue
		}
		var err error
		if samples[row.shape], err = compareContenders(row.shape); err != nil {
			return err
		}
	}
	if len(rows) > 0 {
		printComparison(samples)
	}
	if len(operations) == 0 {
		return nil
	}

	worker, err := startWorker(job{Shape: fleetShape, TimesOperations: true})
	if err != nil {
		return err
	}
	defer worker.close()
	var timings []operationTiming
	if err := worker.runJob(&timings); err != nil {
		return err
	}
	printOperations(timings)
	return nil
}

// compareContenders returns each contender's samples, from interleaved runs.
func compareContenders(shape shape) ([][]sample, error) {
	workers := make([]*worker, len(contenders))
	for index := range contenders {
		var err error
		if workers[index], err = startWorker(job{Shape: shape, Contender: index}); err != nil {
			return nil, err
		}
		defer workers[index].close()
	}
	samples := make([][]sample, len(contenders))
	for round := range *rounds {
		for offset := range contenders {
			index := (round + offset) % len(contenders)
			var taken sample
			if err := workers[index].runJob(&taken); err != nil {
				return nil, fmt.Errorf("%s: %w", contenders[index].name, err)
			}
			samples[index] = append(samples[index], taken)
		}
	}
	return samples, nil
}

// startReplicas returns how a contender reaches its servers. A peer has no replicas.
func startReplicas(own *fleet.Fleet, replicaCount int) (to servers, err error) {
	urls := make([]string, replicaCount)
	for index := range urls {
		replica, err := own.Start("")
		if err != nil {
			return to, err
		}
		urls[index] = replica.URL()
	}
	token, err := own.Token("--all-tenants", "--scope", "read,write")
	return servers{URL: strings.Join(urls, ","), Token: token, Redis: own.Redis}, err
}
