// Started by scripts/bench, which pins this process to core 0. The servers are pinned to core 1.
using System.Globalization;
using StackExchange.Redis;
using TenantCache.Bench;

var rounds = args.Length > 0 ? int.Parse(args[0], CultureInfo.InvariantCulture) : 5;
var duration = TimeSpan.FromSeconds(args.Length > 1 ? double.Parse(args[1], CultureInfo.InvariantCulture) : 0.5);
var keyCount = args.Length > 2 ? int.Parse(args[2], CultureInfo.InvariantCulture) : 100_000;
var rowFilter = args.Length > 3 ? args[3] : "";
ArgumentOutOfRangeException.ThrowIfNegativeOrZero(rounds);
ArgumentOutOfRangeException.ThrowIfLessThanOrEqual(duration, TimeSpan.Zero);
ArgumentOutOfRangeException.ThrowIfLessThan(keyCount, Shape.Fleet.TenantCount);

(string Name, Func<Task> RunAsync)[] rows =
[
    ("Fleet: HybridCache", () => CompareHybridCachesAsync(Shape.Fleet)),
    ("Fleet: IDistributedCache", () => CompareDistributedCachesAsync(Shape.Fleet)),
    ("One instance: HybridCache", () => CompareHybridCachesAsync(Shape.OneInstance)),
    ("One instance: IDistributedCache", () => CompareDistributedCachesAsync(Shape.OneInstance)),
    ("Operations", () => Operations.PrintTableAsync(Shape.Fleet, rounds, duration / 5)),
];
var selectedRows = Array.FindAll(rows, row => row.Name.Contains(rowFilter, StringComparison.OrdinalIgnoreCase));
if (selectedRows.Length == 0)
{
    Console.Error.WriteLine($"No row's name contains '{rowFilter}'. The rows are: {string.Join(", ", rows.Select(row => $"'{row.Name}'"))}.");
    return 2;
}

Console.WriteLine("| Measure | Cache | Result | Client CPU, µs a call | Bytes allocated a call | Stale reads | Ratio in favour of tenantcache |");
Console.WriteLine("|---|---|--:|--:|--:|--:|--:|");
foreach (var row in selectedRows)
{
    GC.Collect();
    await row.RunAsync();
}
return 0;

async Task CompareHybridCachesAsync(Shape shape)
{
    var keys = new KeySpace(shape.TenantCount, keyCount);
    using Deployment ours = await Deployment.StartAsync(shape.ReplicaCount), microsoft = await Deployment.StartAsync(), fusion = await Deployment.StartAsync();
    string[] names = ["tenantcache", "HybridCache", "FusionCache"];
    RedisServer[] redises = [ours.Redis, microsoft.Redis, fusion.Redis];
    Func<LayeredApp>[] factories = [() => new OurHybrid(App.OnTenantCache(ours)), () => new MicrosoftHybrid(App.OnRedis(microsoft.Redis)), () => new Fusion(App.OnRedis(fusion.Redis))];
    var workloads = names.Select(_ => new Workload(keys)).ToArray();
    var instances = new LayeredApp[names.Length][];
    var overheads = new double[names.Length];

    // Ours is filled last, since its near caches keep a value for a minute, and the peers take much of that to fill.
    for (var index = names.Length - 1; index >= 0; index--)
    {
        var before = await UsedMemoryAsync(redises[index]);
        var writer = factories[index]();
        await workloads[index].FillAsync(writer);
        overheads[index] = ((await UsedMemoryAsync(redises[index]) - before) / keys.Keys.Length) - keys.Keys[0].Name.Length - Values.Size;
        // The others start after the fill, or FusionCache's backplane would send each of them every key.
        instances[index] = [writer, .. Enumerable.Range(1, shape.InstanceCount - 1).Select(_ => factories[index]())];
        await workloads[index].WarmUpAsync(instances[index]);
    }

    await CompareAsync($"{shape.Name}: HybridCache, calls a second", names, index => workloads[index].MixAsync(instances[index], duration));
    if (shape == Shape.OneInstance)
    {
        var fullKeys = instances.Select(apps => keys.Keys.Select(key => apps[0].FullKey(key.Name)).ToArray()).ToArray();
        await CompareAsync("Local hit, one caller: hits a second", names, index =>
            Task.Factory.StartNew(() => workloads[index].MeasureHits(instances[index][0], fullKeys[index], duration / 2), TaskCreationOptions.LongRunning));
        foreach (var (index, overhead) in overheads.Index())
        {
            Console.WriteLine($"| Redis bytes an entry, beyond key and value | {names[index]} | {overhead:N0} | | | | {Ratio(index, overhead / overheads[0])} |");
        }
    }
    await Task.WhenAll(instances.SelectMany(apps => apps).Select(app => app.DisposeAsync().AsTask()));
}

async Task CompareDistributedCachesAsync(Shape shape)
{
    var keys = new KeySpace(shape.TenantCount, keyCount);
    using Deployment ourServers = await Deployment.StartAsync(shape.ReplicaCount), theirServers = await Deployment.StartAsync();
    await using Distributed ours = new(App.OnTenantCache(ourServers), prefixed: false), theirs = new(App.OnRedis(theirServers.Redis), prefixed: true);
    (App App, Workload Workload)[] runs = [(ours, new(keys)), (theirs, new(keys))];
    await Task.WhenAll(runs.Select(run => run.Workload.FillAsync(run.App)));

    await CompareAsync($"{shape.Name}: IDistributedCache, calls a second", ["tenantcache", "RedisCache"], index =>
        runs[index].Workload.MixAsync([runs[index].App], duration));
}

// Takes turns among the caches, drops a first round that warms the JIT, and prints medians.
async Task CompareAsync(string measure, string[] names, Func<int, Task<Sample>> run)
{
    var samples = names.Select(_ => new List<Sample>()).ToArray();
    GC.Collect();
    for (var round = 0; round <= rounds; round++)
    {
        foreach (var index in Enumerable.Range(0, names.Length))
        {
            samples[index].Add(await run(index));
            if (Values.TakeLoadCount() is > 0 and var loads)
            {
                Console.Error.WriteLine($"{names[index]} loaded {loads} stored values again in one round.");
            }
        }
    }
    double Median(int index, Func<Sample, double> figure) => samples[index].Skip(1).Select(figure).GetMedian();
    foreach (var (index, name) in names.Index())
    {
        var rate = Median(index, sample => sample.PerSecond);
        var stale = samples[index].Sum(sample => sample.StaleReads);
        var staleness = stale == 0 ? "0" : $"{stale:N0} ({100.0 * stale / samples[index].Sum(sample => sample.Reads):0.0#}%)";
        Console.WriteLine(
            $"| {measure} | {name} | {rate:N0} | {Median(index, sample => sample.CpuMicroseconds):N2} | {Median(index, sample => sample.BytesAllocated):N0} "
            + $"| {staleness} | {Ratio(index, Median(0, sample => sample.PerSecond) / rate)} |");
    }
}

static string Ratio(int index, double ratio) => index == 0 ? "" : $"{ratio:N2}×";

static async Task<double> UsedMemoryAsync(RedisServer redis)
{
    await using var connection = await ConnectionMultiplexer.ConnectAsync($"{redis.Endpoint},allowAdmin=true");
    var info = await connection.GetServers()[0].InfoAsync("memory");
    return double.Parse(info[0].Single(field => field.Key == "used_memory").Value, CultureInfo.InvariantCulture);
}
