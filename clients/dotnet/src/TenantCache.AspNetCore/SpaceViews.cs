using System.Collections.Concurrent;

namespace TenantCache.AspNetCore;

/// <summary>The views of one space, kept so that a call need not make one. <paramref name="getTenantId"/> selects the current one, or throws.</summary>
internal sealed class SpaceViews(TenantCacheClient client, Func<string> getTenantId, string? space, bool usesNearCache)
{
    private const int Capacity = 65_536;

    /// <summary>Not an LRU cache, whose presized table and list items cost each near-cache hit two more CPU cache misses.</summary>
    private readonly ConcurrentDictionary<string, TenantView> _views = [];
    private int _createdCount;

    public TenantCacheClient Client => client;

    public TenantView Current => GetView(getTenantId());

    public TenantView GetView(string tenantId) => _views.TryGetValue(tenantId, out var view) ? view : AddView(tenantId);

    public SpaceViews WithoutNearCache() => new(client, getTenantId, space, usesNearCache: false);

    /// <summary>Clearing the dictionary bounds its size, and loses nothing: a new view finds its tenant's near-cache entries.</summary>
    private TenantView AddView(string tenantId)
    {
        if (Interlocked.Increment(ref _createdCount) % Capacity == 0)
        {
            _views.Clear();
        }
        return _views.GetOrAdd(tenantId, client.CreateView(tenantId, space, usesNearCache));
    }
}
