package main

import (
	"fmt"
	"slices"
	"strings"
)

type row struct {
	title, format string
	shape         shape
	pick          func(sample) float64
	// How many times better ours is than the best peer. Nil where a ratio means nothing.
	ratio func(ours float64, peers []float64) float64
}

func higher(ours float64, peers []float64) float64 { return ours / slices.Max(peers) }
func lower(ours float64, peers []float64) float64  { return slices.Min(peers) / ours }

func getMillionCalls(s sample) float64 { return s.Mix.PerSecond / 1e6 }
func getCPUMicros(s sample) float64    { return s.Mix.CPUMicros }

var rows = []row{
	{"Fleet, 95% reads: million calls a second", "%.2f", fleetShape, getMillionCalls, higher},
	{"Fleet: client CPU per call, µs", "%.2f", fleetShape, getCPUMicros, lower},
	{"Fleet: stale reads, %", "%.3g", fleetShape, func(s sample) float64 { return s.Mix.StalePercent }, nil},
	{"One instance, 95% reads: million calls a second", "%.2f", singleShape, getMillionCalls, higher},
	{"One instance: client CPU per call, µs", "%.2f", singleShape, getCPUMicros, lower},
	{"Local hit, one goroutine: million hits a second", "%.2f", singleShape, func(s sample) float64 { return s.Hits / 1e6 }, higher},
	{"Local hit: bytes allocated", "%.0f", singleShape, func(s sample) float64 { return s.HitBytes }, nil},
}

// printComparison prints the first table, whose ratios are charted.
func printComparison(samples map[shape][][]sample) {
	fmt.Print("| Go |")
	for _, contender := range contenders {
		fmt.Printf(" %s |", contender.name)
	}
	fmt.Printf(" Ratio to the best peer |\n|---|%s\n", strings.Repeat("--:|", len(contenders)+1))
	for _, row := range rows {
		fmt.Printf("| %s |", row.title)
		var medians []float64
		for index := range contenders {
			var values []float64
			for _, s := range samples[row.shape][index] {
				values = append(values, row.pick(s))
			}
			medians = append(medians, computeMedian(values))
			fmt.Printf(" "+row.format+" |", medians[index])
		}
		if row.ratio != nil && len(medians) > 1 {
			fmt.Printf(" %.2f", row.ratio(medians[0], medians[1:]))
		}
		fmt.Println(" |")
	}
	fmt.Printf("\nMedians of %d interleaved runs.", *rounds)
	if fleetSamples := samples[fleetShape]; fleetSamples != nil {
		// A median could hide a rare stale read.
		worst := 0.0
		for _, s := range fleetSamples[0] {
			worst = max(worst, s.Mix.StalePercent)
		}
		fmt.Printf(" In its worst run, %.3g%% of tenantcache's reads were stale.", worst)
	}
	fmt.Println()
}

func printOperations(timings []operationTiming) {
	fmt.Println("\n| Operation, from one caller in the fleet | Each value | Operations a second | p50 µs | Client CPU, µs an operation |")
	fmt.Println("|---|---|--:|--:|--:|")
	for index, timing := range timings {
		operation := operations[index]
		fmt.Printf("| %s | %s | %.0f | %.0f | %.0f |\n", operation.name, formatSize(operation.valueBytes), timing.PerSecond, timing.P50Micros, timing.CPUMicros)
	}
}

func formatSize(byteCount int) string {
	switch {
	case byteCount == 0:
		return ""
	case byteCount < 1<<10:
		return fmt.Sprintf("%d B", byteCount)
	default:
		return fmt.Sprintf("%d KiB", byteCount>>10)
	}
}

// computeMedian sorts values.
func computeMedian(values []float64) float64 {
	slices.Sort(values)
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}
