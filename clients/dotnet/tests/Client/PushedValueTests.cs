using System.Diagnostics;
using Google.Protobuf;
using Google.Protobuf.WellKnownTypes;
using Microsoft.Extensions.Caching.Hybrid;
using Microsoft.Extensions.DependencyInjection;
using TenantCache.V1;

namespace TenantCache.Tests.Client;

/// <summary>A replica pushes only the values that were written through it, so the writer and the reader both use replica A.</summary>
public sealed class PushedValueTests(Fleet fleet) : FleetTests(fleet)
{
    [Fact]
    public async Task Freshness_another_clients_write_is_read_with_no_call()
    {
        await using var app = Fleet.CreateTenantApp(Fleet.A, Tenant);
        var reader = app.GetRequiredService<HybridCache>();
        var (version, pushCount) = (0, 0);

        // Some drops have no value, and the first ones never do.
        await Wait.UntilAsync(async () =>
        {
            await Cache.SetAsync("key", $"{++version}");
            var callCount = await Fleet.A.GetCallCountAsync(Tenant);
            Assert.Equal($"{version}", await reader.GetOrCreateAsync("key", _ => ValueTask.FromResult("loaded")));
            pushCount += await Fleet.A.GetCallCountAsync(Tenant) == callCount ? 1 : 0;
            return pushCount == 10;
        });
    }

    [Fact]
    public async Task No_revival_a_pushed_value_is_dropped_by_a_removal()
    {
        await using var reader = Fleet.A.Connect();
        await WriteUntilPushedAsync(reader.ForTenant(Tenant), options: null);

        await Other.RemoveAsync("key");

        Assert.Null(await reader.ForTenant(Tenant).GetTextAsync("key"));
    }

    [Fact]
    public async Task Expiry_ends_a_pushed_value()
    {
        var ttl = TimeSpan.FromSeconds(1);
        await using var reader = Fleet.A.Connect();
        var cache = reader.ForTenant(Tenant);
        await WriteUntilPushedAsync(cache, new() { Ttl = ttl });
        var clock = Stopwatch.StartNew();

        // The reads keep the lease valid, so only the expiry can end the entry.
        await Wait.UntilAsync(async () => await cache.GetTextAsync("key") is null || clock.Elapsed > ttl);

        Assert.Null(await cache.GetTextAsync("key"));
    }

    /// <summary>Overwrites "key" until <paramref name="reader"/> has the new value in its near cache before it has read it.</summary>
    private Task WriteUntilPushedAsync(TenantView reader, CacheEntryOptions? options) => Wait.UntilAsync(async () =>
    {
        var value = Guid.NewGuid().ToString();
        await Cache.SetAsync("key", value, options);
        var isPushed = reader.FindNearBytes("key") is not null;
        return await reader.GetTextAsync("key") == value && isPushed;
    });
}

/// <summary>The sequences of drops that a test cannot cause on a real replica.</summary>
public sealed class PushedValueOrderTests : IAsyncLifetime, IDisposable
{
    private static readonly uint LongNearMs = (uint)TimeSpan.FromHours(1).TotalMilliseconds;

    private MockReplica _replica = null!;
    private TenantCacheClient _client = null!;
    private TenantView _cache = null!;
    private volatile Drop[] _nextDrops = [];
    private volatile bool _answersLeaseRequests = true;

    public async Task InitializeAsync()
    {
        _replica = await MockReplica.StartAsync(Respond);
        _client = new(new() { Address = _replica.Address, Timeout = Wait.Timeout });
        _cache = _client.ForTenant("acme");
        await _cache.WaitUntilNearCachedAsync("key");
    }

    public Task DisposeAsync() => _replica.DisposeAsync().AsTask();

    public void Dispose() => _client.Dispose();

    [Theory]
    [InlineData("first", "second", "second")]
    [InlineData("first", "", "")]
    [InlineData("first", null, "read")]
    public async Task Freshness_the_last_drop_of_a_frame_decides_the_value(string first, string? second, string expected)
    {
        await ReceiveDropsAsync(CreatePush(first, LongNearMs), second is null ? new() { Key = "key" } : CreatePush(second, LongNearMs));

        Assert.Equal(expected, await _cache.GetTextAsync("key"));
    }

    [Fact]
    public async Task Expiry_counts_from_the_latest_answered_lease_request()
    {
        const uint NearMs = 200;
        _answersLeaseRequests = false;
        await ReceiveDropsAsync();
        var clock = Stopwatch.StartNew();
        await Wait.UntilAsync(() => clock.ElapsedMilliseconds > NearMs);

        await ReceiveDropsAsync(CreatePush("pushed", NearMs));

        Assert.Equal("read", await _cache.GetTextAsync("key"));
    }

    /// <summary>The pushed value may predate the write, and would be served as a stale entry if the stream broke before the reply.</summary>
    [Fact]
    public async Task No_revival_a_push_does_not_restore_a_key_whose_write_has_no_reply()
    {
        using var cancellation = new CancellationTokenSource();
        var write = _cache.SetAsync("key", "written", cancellationToken: cancellation.Token).AsTask();
        await cancellation.CancelAsync();
        await Assert.ThrowsAsync<OperationCanceledException>(() => write);

        await ReceiveDropsAsync(CreatePush("pushed", LongNearMs));

        Assert.Null(_cache.FindNearBytes("key"));
    }

    private static Drop CreatePush(string value, uint nearMs) => new() { Key = "key", Value = ByteString.CopyFromUtf8(value), NearMs = nearMs };

    private async Task ReceiveDropsAsync(params Drop[] drops)
    {
        _nextDrops = drops;
        await _cache.RefreshAsync("other");
    }

    /// <summary>Answers a read with "read", a Refresh with <see cref="_nextDrops"/>, and a write never.</summary>
    private void Respond(StreamRequest request, StreamResponse response)
    {
        response.Lease = _answersLeaseRequests ? response.Lease : null;
        Assert.All(request.Binds, bind => Assert.True(bind.PushedValues));
        response.Bound.AddRange(request.Binds.Select(bind => new Bound { Handle = bind.Handle, OutageStaleFor = Wait.Timeout.ToDuration() }));
        foreach (var id in request.Gets?.Ids ?? [])
        {
            response.Replies.Add(new Reply { Id = id, NearMs = LongNearMs, Get = new() { Found = true, Value = ByteString.CopyFromUtf8("read") } });
        }
        foreach (var call in request.Calls.Where(call => call.Refresh is not null))
        {
            response.Drops.AddRange(_nextDrops.Select(drop => new Drop(drop) { Handle = call.Handle }));
            response.Replies.Add(new Reply { Id = call.Id, Refresh = new() });
        }
    }
}
