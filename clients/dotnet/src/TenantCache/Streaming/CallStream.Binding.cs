using TenantCache.Near;
using TenantCache.V1;

namespace TenantCache.Streaming;

/// <summary>Binds handles, renews their tokens, and unbinds those of tenants that have changed replica.</summary>
internal sealed partial class CallStream
{
    private const int MaxHandles = 65_536;
    private static readonly TimeSpan MinRenewalInterval = TimeSpan.FromSeconds(1);

    /// <summary>The bindings that accept new calls.</summary>
    private readonly Dictionary<(TenantSpace, bool UsesNearCache), Binding> _activeBindings = [];

    /// <summary>The bindings that are unbound once their outstanding calls have finished.</summary>
    private readonly HashSet<Binding> _retiredBindings = [];

    /// <summary>Both kinds. A handle is never reused, because frames that refer to it may still be in flight.</summary>
    private readonly Dictionary<uint, Binding> _bindingsByHandle = [];
    private readonly Queue<Bind> _binds = [];
    private readonly List<uint> _unbinds = [];
    private uint _lastHandle;

    /// <summary>The oldest version of the route table that any active binding was checked against.</summary>
    private long _checkedRouteVersion = long.MaxValue;

    public void AttachScope(Scope scope)
    {
        lock (_gate)
        {
            scope.Binding = _activeBindings.GetValueOrDefault((scope.TenantSpace, scope.UsesNearCache));
        }
    }

    /// <summary>Returns null when the handles are exhausted. A new stream then starts with only those in use.</summary>
    private Binding? GetOrAddBinding(PendingCall call)
    {
        var scope = call.Scope;
        if (scope.Binding is { IsClosed: false } cached && cached.Stream == this)
        {
            return cached;
        }
        if (!_activeBindings.TryGetValue((scope.TenantSpace, scope.UsesNearCache), out var binding))
        {
            if (_bindingsByHandle.Count == MaxHandles || _lastHandle == uint.MaxValue)
            {
                return null;
            }
            binding = new(this, ++_lastHandle, scope.TenantSpace, scope.UsesNearCache ? _router.NearCache : null, _lease);
            _activeBindings.Add((scope.TenantSpace, scope.UsesNearCache), binding);
            _bindingsByHandle.Add(binding.Handle, binding);
            _checkedRouteVersion = Math.Min(_checkedRouteVersion, call.Route.Version);
        }
        return scope.Binding = binding;
    }

    /// <summary>Returns null if the handle has been unbound.</summary>
    private Binding? FindBinding(uint handle)
    {
        lock (_gate)
        {
            return _bindingsByHandle.GetValueOrDefault(handle);
        }
    }

    /// <summary>Drops the near-cache entries of the tenants that are now routed to another replica.</summary>
    private void RetireMovedBindings()
    {
        var routes = _router.Routes;
        Binding[] bindings;
        lock (_gate)
        {
            var version = routes.Version;
            if (_checkedRouteVersion >= version)
            {
                return;
            }
            _checkedRouteVersion = version;
            bindings = [.. _activeBindings.Values];
        }
        // Outside the lock, because a change of replicas needs new hashes for every tenant.
        var movedBindings = Array.FindAll(bindings, binding => routes.GetRoute(binding.TenantSpace.Tenant).Replica != _replica);
        lock (_gate)
        {
            foreach (var binding in movedBindings.Where(binding => !binding.IsClosed))
            {
                binding.Close();
                _router.StalePartitions.OnBindingClosed(binding, leaseEnd: null);
                _activeBindings.Remove((binding.TenantSpace, binding.NearCache is not null));
                _retiredBindings.Add(binding);
            }
        }
    }

    private void UnbindRetiredBindings()
    {
        // The replica applies a frame's unbinds before its binds, so a queued bind would restore its handle.
        if (_retiredBindings.Count == 0 || _binds.Count > 0)
        {
            return;
        }
        foreach (var binding in _retiredBindings.Except(_outstanding.Values.Select(call => call.Binding)).ToList())
        {
            _retiredBindings.Remove(binding);
            _bindingsByHandle.Remove(binding.Handle);
            _unbinds.Add(binding.Handle);
            WakeSender();
        }
    }

    private void RemoveAllBindings(TimeSpan? leaseEnd)
    {
        foreach (var binding in _bindingsByHandle.Values)
        {
            binding.Close();
            _router.StalePartitions.OnBindingClosed(binding, leaseEnd);
            binding.CallsAwaitingToken.Clear();
        }
        _bindingsByHandle.Clear();
        _activeBindings.Clear();
        _retiredBindings.Clear();
    }

    private void EnqueueOnceBound(PendingCall call)
    {
        if (call.Binding.HasToken)
        {
            EnqueueCall(call);
        }
        else
        {
            call.Binding.CallsAwaitingToken.Add(call);
            StartTokenFetch(call.Binding);
        }
    }

    private static void StartTokenFetch(Binding binding)
    {
        if (!binding.IsFetchingToken)
        {
            binding.IsFetchingToken = true;
            ThreadPool.UnsafeQueueUserWorkItem(static binding => _ = binding.Stream.BindAsync(binding), binding, preferLocal: false);
        }
    }

    private async Task BindAsync(Binding binding)
    {
        var (tenant, space) = binding.TenantSpace;
        var hasNearCache = binding.NearCache is not null;
        var bind = new Bind { Handle = binding.Handle, Tenant = tenant, Space = space, NearCache = hasNearCache, PushedValues = hasNearCache };
        TenantCacheException? failure = null;
        try
        {
            bind.Token = await _router.Options.GetTokenAsync(tenant).ConfigureAwait(false);
        }
        catch (TenantCacheException error)
        {
            failure = error;
        }
        lock (_gate)
        {
            if (!_bindingsByHandle.ContainsKey(binding.Handle))
            {
                return;
            }
            binding.IsFetchingToken = false;
            binding.RenewAt = Clock.Now + MinRenewalInterval;
            if (failure is null)
            {
                binding.HasToken = true;
                binding.TokenVersion++;
                _binds.Enqueue(bind);
                binding.CallsAwaitingToken.ForEach(EnqueueCall);
                WakeSender();
            }
            else
            {
                foreach (var call in binding.CallsAwaitingToken)
                {
                    _outstanding.Remove(call.Id);
                    call.FailWithoutReply(failure);
                }
            }
            binding.CallsAwaitingToken.Clear();
        }
    }

    private void ApplyBound(Bound bound)
    {
        if (FindBinding(bound.Handle) is not { } binding)
        {
            return;
        }
        var isOwnTenant = binding.TenantSpace.Tenant.Length == 0 && bound.Tenant.Length > 0;
        lock (_gate)
        {
            if (bound.Failure is not null)
            {
                binding.HasToken = false;
                binding.InvalidateEntries();
                // No call reports the refusal of a background renewal, or one whose caller has cancelled.
                if (TenantCacheException.From(bound.Failure).IsCredentialRefusal)
                {
                    _router.StalePartitions.DropTenant(binding.TenantSpace.Tenant);
                }
            }
            if (isOwnTenant)
            {
                if (binding.BoundTenant != bound.Tenant)
                {
                    binding.BoundTenant = bound.Tenant;
                    binding.InvalidateEntries();
                }
                _router.StalePartitions.OnOwnTenantBound(bound.Tenant);
            }
            binding.CredentialExpiry = bound.ExpiresIn is null ? TimeSpan.MaxValue : Clock.Now + bound.ExpiresIn.ToTimeSpan();
            if (binding is { NearCache: not null, IsClosed: false })
            {
                _router.StalePartitions.Register(binding, bound.OutageStaleFor?.ToTimeSpan());
            }
            binding.RenewAt = bound.ExpiresIn is null ? TimeSpan.MaxValue : Clock.Now + MinRenewalInterval + (bound.ExpiresIn.ToTimeSpan() / 2);
        }
        if (isOwnTenant)
        {
            _router.Routes.SetOwnTenant(bound.Tenant);
        }
    }

    /// <summary>Sends a call once more if its token was refused, since a newer one may be available.</summary>
    private bool TrySubmitWithNewToken(PendingCall call)
    {
        if (call.TokenReplaced)
        {
            return false;
        }
        call.TokenReplaced = true;
        lock (_gate)
        {
            call.Binding.HasToken &= call.Binding.TokenVersion != call.TokenVersion;
        }
        _router.Submit(call);
        return true;
    }
}
