package main

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"slices"

	"github.com/tenantcache/tenantcache/clients/go/internal/fleet"
)

// A job is one round of a contender, or all rounds of the SDK's operations.
type job struct {
	Servers         servers
	Shape           shape
	Contender       int
	TimesOperations bool
}

// A sample is one contender's figures from one round. Local hits are measured only on one instance.
type sample struct {
	Hits, HitBytes float64
	Mix            mixResult
}

// A worker is a child process that repeats one job. It has its own heap and its own Redis, so that no contender
// pays for another's garbage or invalidations. It lasts for all rounds, since filling its caches takes seconds.
type worker struct {
	job     job
	servers *fleet.Fleet
	command *exec.Cmd
	input   io.WriteCloser
	output  io.Reader
}

func startWorker(job job) (_ *worker, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	w := &worker{job: job, command: exec.Command("taskset", slices.Concat([]string{"-c", *loadCore, self, "-worker"}, os.Args[1:])...)}
	if w.servers, err = fleet.New("taskset", "-c", *serverCore); err != nil {
		return nil, err
	}
	replicaCount := 0
	if job.Contender == 0 {
		replicaCount = job.Shape.ReplicaCount
	}
	var errs [3]error
	w.job.Servers, errs[0] = startReplicas(w.servers, replicaCount)
	w.input, errs[1] = w.command.StdinPipe()
	w.output, errs[2] = w.command.StdoutPipe()
	w.command.Stderr = os.Stderr
	if err = errors.Join(errs[:]...); err == nil {
		err = w.command.Start()
	}
	if err != nil {
		w.servers.Close()
		return nil, err
	}
	return w, nil
}

// runJob decodes the job's result into result.
func (w *worker) runJob(result any) error {
	if err := json.NewEncoder(w.input).Encode(w.job); err != nil {
		return err
	}
	return json.NewDecoder(w.output).Decode(result)
}

func (w *worker) close() {
	_ = w.input.Close()
	_ = w.command.Wait()
	w.servers.Close()
}

// serveJobs is the worker's side. It does nothing between jobs, when another worker has the core.
func serveJobs() error {
	var work *workload
	var apps []instance
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var job job
		err := input.Decode(&job)
		if err == nil && work == nil && !job.TimesOperations {
			work = newWorkload(job.Shape.TenantCount)
			apps, err = connectInstances(job, work)
		}
		var result any
		switch {
		case err != nil:
		case job.TimesOperations:
			result, err = timeOperations(job.Servers, job.Shape.TenantCount)
		default:
			result, err = measureRound(job, work, apps)
		}
		if err == nil {
			err = json.NewEncoder(os.Stdout).Encode(result)
		}
		if err != nil {
			return err
		}
	}
	for _, app := range apps {
		app.close()
	}
	return nil
}

// connectInstances also stores every key. It leaves several instances in the steady state.
func connectInstances(job job, work *workload) ([]instance, error) {
	apps := make([]instance, job.Shape.InstanceCount)
	for index := range apps {
		var err error
		if apps[index], err = contenders[job.Contender].connect(job.Servers, job.Shape.TenantCount); err != nil {
			return nil, err
		}
	}
	if err := work.store(apps[0]); err != nil || len(apps) == 1 {
		return apps, err
	}
	// A server that adapts to the workload, as a replica does in choosing between a drop and a pushed value, must
	// see it before overwriteShare. Otherwise those writes would be handled as in a cold start.
	if _, err := work.mix(adaptationTime, nil, apps...); err != nil {
		return nil, err
	}
	if err := work.warm(apps); err != nil {
		return nil, err
	}
	return apps, work.overwriteShare(apps)
}

func measureRound(job job, work *workload, apps []instance) (taken sample, err error) {
	if len(apps) == 1 {
		// Local hits need the keys that the previous round's writes invalidated.
		if err := work.warm(apps); err != nil {
			return taken, err
		}
		if taken.Hits, taken.HitBytes, err = work.hits(apps[0], *length/2); err == nil {
			taken.Mix, err = work.mix(*length, nil, apps...)
		}
		return taken, err
	}
	runtime.GC()
	if *profile != "" && job.Contender == 0 {
		file, err := os.Create(*profile)
		if err != nil {
			return taken, err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return taken, err
		}
		defer pprof.StopCPUProfile()
	}
	taken.Mix, err = work.mix(*length, newHistory(*length, len(work.keys)), apps...)
	return taken, err
}
