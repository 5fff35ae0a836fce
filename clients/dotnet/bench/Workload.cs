using System.Globalization;
using Microsoft.AspNetCore.Http;

namespace TenantCache.Bench;

/// <summary>Values of 256 bytes that begin with their version.</summary>
internal static class Values
{
    public const int Size = 256;

    private static int s_loads;

    public static string Text(int version) => string.Create(Size, version, static (text, version) =>
    {
        text.Fill('x');
        version.TryFormat(text, out _, "X8", CultureInfo.InvariantCulture);
    });

    public static int Version(string text) => int.Parse(text.AsSpan(0, 8), NumberStyles.AllowHexSpecifier, CultureInfo.InvariantCulture);

    public static byte[] Bytes(int version)
    {
        var bytes = new byte[Size];
        BitConverter.TryWriteBytes(bytes, version);
        return bytes;
    }

    /// <summary>Every key is stored first, but a cache may reload one whose write it raced. Version 0 is never stale.</summary>
    public static ValueTask<string> Load()
    {
        Interlocked.Increment(ref s_loads);
        return new(Text(0));
    }

    public static int TakeLoadCount() => Interlocked.Exchange(ref s_loads, 0);
}

/// <summary>One contender's calls, with the history that tells a stale read from a fresh one.</summary>
internal sealed class Workload(KeySpace keys)
{
    public const int Callers = 64;

    /// <summary>One call in this many is a write.</summary>
    private const int WriteInterval = 20;

    private static readonly TimeSpan AdaptationDuration = TimeSpan.FromSeconds(1);

    /// <summary>Writes take rising versions. This holds, for each, the latest version begun when it was acknowledged.</summary>
    private readonly int[] _acknowledgedAt = new int[1 << 26];

    /// <summary>For each key, the highest version that has been acknowledged.</summary>
    private readonly int[] _floor = new int[keys.Keys.Length];
    private int _version;
    private int _runCount;

    public Task FillAsync(App app) => ForEachKeyAsync(async (request, key) => await WriteAsync(app, request, key));

    /// <summary>Puts the instances' caches in the steady state of <see cref="MixAsync"/>, which a short run would not reach.</summary>
    public async Task WarmUpAsync(App[] apps)
    {
        // A cache may adapt to the workload: a replica pushes new values only to a client that reads overwritten keys again.
        await MixAsync(apps, AdaptationDuration);
        foreach (var app in apps)
        {
            await ForEachKeyAsync(async (request, key) => await app.ReadAsync(keys.SelectKey(request, key)));
        }
        if (apps.Length > 1)
        {
            await OverwriteShareAsync(apps);
        }
    }

    /// <summary>The callers are spread over the instances, and make 95% reads.</summary>
    public async Task<Sample> MixAsync(App[] apps, TimeSpan duration)
    {
        var (calls, reads, stale, run) = (0L, 0L, 0L, _runCount++);
        var meter = new Meter();
        await Task.WhenAll(Enumerable.Range(0, Callers).Select(caller => Task.Run(async () =>
        {
            var (app, request, random) = (apps[caller % apps.Length], KeySpace.StartRequest(), new Random((run * Callers) + caller));
            var (ownCalls, ownReads, ownStale) = (0, 0, 0);
            for (var draw = random.Next(KeySpace.DrawCount); ownCalls % 64 != 0 || meter.Elapsed < duration; ownCalls++)
            {
                var key = keys.Draws[draw++ % KeySpace.DrawCount];
                if ((ownCalls + caller) % WriteInterval == 0)
                {
                    await WriteAsync(app, request, key);
                    continue;
                }
                // Stale: a write that began after this value's was acknowledged had itself been acknowledged.
                var floor = Volatile.Read(ref _floor[key]);
                var version = await app.ReadAsync(keys.SelectKey(request, key));
                ownStale += version < floor && Volatile.Read(ref _acknowledgedAt[version]) is > 0 and var at && at < floor ? 1 : 0;
                ownReads++;
            }
            Interlocked.Add(ref calls, ownCalls);
            Interlocked.Add(ref reads, ownReads);
            Interlocked.Add(ref stale, ownStale);
        })));
        return meter.Stop(calls, GC.GetTotalAllocatedBytes() - meter.AllocatedBefore, reads, stale);
    }

    /// <summary>One caller of the only tenant, on a thread of its own. Allocation is that of the median thousand hits.</summary>
    public Sample MeasureHits(LayeredApp app, string[] fullKeys, TimeSpan duration)
    {
        KeySpace.StartRequest().User = keys.Keys[0].User;
        var draws = keys.Draws;
        var allocations = new List<long>(1 << 16);
        var calls = 0;
        var meter = new Meter();
        while (meter.Elapsed < duration)
        {
            var before = GC.GetAllocatedBytesForCurrentThread();
            for (var end = calls + 1_000; calls < end; calls++)
            {
                var hit = app.HitAsync(fullKeys[draws[calls % KeySpace.DrawCount]]);
                _ = hit.IsCompletedSuccessfully ? hit.Result : hit.AsTask().Result;
            }
            allocations.Add(GC.GetAllocatedBytesForCurrentThread() - before);
        }
        return meter.Stop(calls, allocations.GetMedian() * allocations.Count, calls, 0);
    }

    /// <summary>In the steady state, the latest event that concerns an instance's copy of a key is a write, by any instance, for this share of the keys.</summary>
    private Task OverwriteShareAsync(App[] apps)
    {
        const double WriteShare = 1.0 / WriteInterval;
        var (share, random) = (WriteShare / (WriteShare + ((1 - WriteShare) / apps.Length)), new Random(2));
        var isSelected = Array.ConvertAll(keys.Keys, _ => random.NextDouble() < share);
        return ForEachKeyAsync((request, key) => isSelected[key] ? WriteAsync(apps[0], request, key).AsTask() : Task.CompletedTask);
    }

    private Task ForEachKeyAsync(Func<HttpContext, int, Task> action) => Task.WhenAll(Enumerable.Range(0, Callers).Select(async caller =>
    {
        var request = KeySpace.StartRequest();
        for (var key = caller; key < keys.Keys.Length; key += Callers)
        {
            await action(request, key);
        }
    }));

    private async ValueTask WriteAsync(App app, HttpContext request, int key)
    {
        var version = Interlocked.Increment(ref _version);
        await app.WriteAsync(keys.SelectKey(request, key), version);
        Volatile.Write(ref _acknowledgedAt[version], Volatile.Read(ref _version));
        // A lost race only lowers the floor, which can hide a stale read but never invent one.
        Volatile.Write(ref _floor[key], Math.Max(_floor[key], version));
    }
}
