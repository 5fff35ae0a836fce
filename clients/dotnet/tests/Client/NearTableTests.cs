using TenantCache.Near;

namespace TenantCache.Tests.Client;

public sealed class NearTableTests
{
    private static readonly string[] Keys = [.. Enumerable.Range(0, 300).Select(index => $"{index}")];

    [Fact]
    public void The_table_matches_a_dictionary_while_it_grows_and_shrinks()
    {
        var (table, expected, random) = (new NearTable(long.MaxValue), new Dictionary<int, NearEntry>(), new Random(1));
        foreach (var setProbability in new[] { 0.9, 0.5, 0.02, 0.7 })
        {
            for (var step = 1; step <= 1_000; step++)
            {
                var keyIndex = random.Next(Keys.Length);
                if (random.NextDouble() < setProbability)
                {
                    table.Set(CreateKey(keyIndex), null, expected[keyIndex] = CreateEntry(keyIndex, step));
                }
                else
                {
                    table.Remove(CreateKey(keyIndex));
                    expected.Remove(keyIndex);
                }
                if (step % 50 == 0)
                {
                    Assert.DoesNotContain(Enumerable.Range(0, Keys.Length), index => table.GetOrDefault(CreateKey(index)) != expected.GetValueOrDefault(index));
                }
            }
        }
    }

    [Fact]
    public void Eviction_keeps_the_weight_bound_and_the_entries_that_are_read()
    {
        const int MaxWeight = 100, HotKeyCount = 5;
        var table = new NearTable(MaxWeight);
        for (var keyIndex = 0; keyIndex < Keys.Length; keyIndex++)
        {
            table.Set(CreateKey(keyIndex), null, CreateEntry(keyIndex, 1));
            for (var readCount = 0; readCount < 3 * HotKeyCount; readCount++)
            {
                table.TryReadOptimistically(CreateKey(readCount % HotKeyCount), out _);
            }
        }

        var weights = Enumerable.Range(0, Keys.Length).Select(index => table.GetOrDefault(CreateKey(index)).Weight).ToArray();
        Assert.Equal(MaxWeight, weights.Sum());
        Assert.Equal(HotKeyCount, weights[..HotKeyCount].Sum());
    }

    [Fact]
    public async Task Isolation_a_read_that_races_writes_returns_a_whole_entry_of_its_own_key()
    {
        const int KeyCount = 8;
        var table = new NearTable(long.MaxValue);
        table.Set(CreateKey(0), null, CreateEntry(0, 0));
        using var cancellation = new CancellationTokenSource();
        var writeCount = 0;
        var writer = Task.Run(() =>
        {
            for (var random = new Random(1); !cancellation.IsCancellationRequested; Interlocked.Increment(ref writeCount))
            {
                var keyIndex = random.Next(KeyCount);
                table.Remove(CreateKey(keyIndex));
                table.Set(CreateKey(keyIndex), Keys[keyIndex], CreateEntry(keyIndex, writeCount));
            }
        });

        var (hitCount, wrongCount) = (0, 0);
        for (var keyIndex = 0; !writer.IsCompleted && (hitCount < 1_000_000 || Volatile.Read(ref writeCount) < 500_000); keyIndex = (keyIndex + 1) % KeyCount)
        {
            if (table.TryReadOptimistically(CreateKey(keyIndex), out var entry))
            {
                hitCount = Math.Min(hitCount + 1, 1_000_000);
                wrongCount += entry == CreateEntry(keyIndex, entry.Epoch) ? 0 : 1;
            }
        }
        await cancellation.CancelAsync();
        await writer;

        Assert.Equal(0, wrongCount);
    }

    /// <summary>The hashes collide, and their probes wrap around the end of the array.</summary>
    private static NearKey CreateKey(int keyIndex) => new(-(keyIndex / 4 * 3) - 1, Keys[keyIndex]);

    private static NearEntry CreateEntry(int keyIndex, long version) => new(Keys[keyIndex], null, new(version), version, Weight: 1);
}
