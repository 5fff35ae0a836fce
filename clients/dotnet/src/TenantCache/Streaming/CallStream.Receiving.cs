using System.Buffers;
using System.Runtime.InteropServices;
using Google.Protobuf;
using TenantCache.V1;

namespace TenantCache.Streaming;

/// <summary>Applies the service's frames. Their order, and that of their fields, is what keeps the near cache fresh.</summary>
internal sealed partial class CallStream
{
    private const int GroupingThreshold = 12;
    private const int MinGroupSize = 4;
    private const int MaxGroupCount = 16;

    private readonly List<PendingCall> _answeredCalls = [];
    private bool _isSuspended;

    /// <summary>When the latest answered lease request was sent. A pushed value's <c>near_ms</c> counts from then.</summary>
    private TimeSpan? _answeredLeaseRequestedAt;

    private void ApplyFrame(StreamResponse frame)
    {
        foreach (var bound in frame.Bound)
        {
            ApplyBound(bound);
        }
        ApplyDrops(frame);
        foreach (var chunk in frame.Chunks)
        {
            lock (_gate)
            {
                if (_outstanding.TryGetValue(chunk.Id, out var call))
                {
                    (call.Chunks ??= []).Add(chunk.Data);
                }
            }
        }
        if (frame.Values is { } values)
        {
            ApplyValues(values);
        }
        foreach (var reply in frame.Replies)
        {
            ApplyReply(reply);
        }
        if (frame.Lease is { } lease)
        {
            ApplyLease(lease);
        }
        // Callers resume only after the lease, so that their next read can already be a near hit.
        if (_answeredCalls.Count(static call => call.Payload is not null && call.Binding.NearCache is not null) > GroupingThreshold)
        {
            _ = CompleteInGroupsAsync([.. _answeredCalls]);
        }
        else
        {
            _answeredCalls.ForEach(CompleteCall);
        }
        _answeredCalls.Clear();
        if (frame.GoAway)
        {
            Drain();
        }
    }

    /// <summary>
    /// Callers that resume together all run before the next frame leaves, and the service idles meanwhile. In groups they
    /// cost more frames, which pays only if both sides have much to do: near hits here, and writes there.
    /// </summary>
    private async Task CompleteInGroupsAsync(PendingCall[] calls)
    {
        foreach (var group in calls.Chunk(Math.Max(MinGroupSize, calls.Length / MaxGroupCount)))
        {
            await Task.Yield();
            Array.ForEach(group, CompleteCall);
        }
    }

    private void ApplyDrops(StreamResponse frame)
    {
        foreach (var drop in frame.Drops)
        {
            if (FindBinding(drop.Handle) is not { } binding)
            {
                continue;
            }
            if (drop.Key.Length == 0)
            {
                binding.InvalidateEntries();
            }
            else if (drop.NearMs != 0 && _answeredLeaseRequestedAt is { } requestedAt)
            {
                binding.NearCache?.Replace(binding, drop.Key, GetArray(drop.Value), requestedAt + TimeSpan.FromMilliseconds(drop.NearMs));
            }
            else
            {
                binding.NearCache?.Drop(binding, drop.Key);
            }
        }
        if (frame.DropSequence != 0)
        {
            lock (_gate)
            {
                _dropsApplied = frame.DropSequence;
                WakeSender();
            }
        }
    }

    private void ApplyValues(PackedValues values)
    {
        var rest = values.Values.Memory;
        for (var index = 0; index < values.Ids.Count; index++)
        {
            var length = (int)values.Lengths[index] - 1;
            ReadOnlyMemory<byte>? value = null;
            if (length >= 0)
            {
                value = rest[..length];
                rest = rest[length..];
            }
            if (TakeOutstanding(values.Ids[index]) is { } call)
            {
                call.Value = value;
                UpdateNearCache(call, values.NearMs.Count == 0 ? 0 : values.NearMs[index]);
                _answeredCalls.Add(call);
            }
        }
    }

    private void ApplyReply(Reply reply)
    {
        if (TakeOutstanding(reply.Id) is not { } call)
        {
            return;
        }
        var value = reply switch
        {
            { Get.Found: true } => reply.Get.Value,
            { GetOrLease.Found: true } => reply.GetOrLease.Value,
            { GetAndRemove.Found: true } => reply.GetAndRemove.Value,
            { ReleaseLease.Found: true } => reply.ReleaseLease.Value,
            _ => null,
        };
        if (value is not null)
        {
            call.Value = call.Chunks is null ? value.Memory : JoinChunks([.. call.Chunks, value]);
        }
        call.Reply = reply;
        UpdateNearCache(call, reply.NearMs);
        if (reply.Failure is not { } failure)
        {
            _answeredCalls.Add(call);
        }
        else if (!TrySubmitAgain(call, failure.Reason))
        {
            call.Fail(TenantCacheException.From(failure));
        }
    }

    /// <summary>These refusals mean that the call was not applied, so a write can be sent again too.</summary>
    private bool TrySubmitAgain(PendingCall call, ErrorReason reason) => reason switch
    {
        ErrorReason.CredentialExpired or ErrorReason.CredentialInvalid => TrySubmitWithNewToken(call),
        ErrorReason.PlacementOutdated => _router.TrySubmitToNextReplica(call, _replica),
        _ => false,
    };

    private void ApplyLease(NearLease lease)
    {
        lock (_gate)
        {
            if (lease.Id != _leaseId || _isDraining)
            {
                return;
            }
            _lease.ExtendTo(_leaseRequestedAt + TimeSpan.FromMicroseconds(lease.Micros));
            (_answeredLeaseRequestedAt, _leaseRequestedAt) = (_leaseRequestedAt, TimeSpan.Zero);
            SetSuspended(lease.Suspended);
            foreach (var ping in _pings)
            {
                _outstanding.Remove(ping.Id);
                ping.Complete();
            }
            _pings.Clear();
        }
    }

    private void SetSuspended(bool isSuspended)
    {
        if (_isSuspended == isSuspended)
        {
            return;
        }
        _isSuspended = isSuspended;
        _router.AddSuspendedStreams(isSuspended ? 1 : -1);
        if (isSuspended)
        {
            _router.Options.ReportInBackground(new TimeoutException(
                $"The replica {_replica.Endpoint.Name} suspended the near cache, because this process was slow to confirm an invalidation. Reads go to the service meanwhile."));
        }
    }

    /// <summary>Runs even if the caller has given up, since the service counts on a write replacing the old value.</summary>
    private void UpdateNearCache(PendingCall call, uint nearMs)
    {
        _router.StalePartitions.OnReply(call.Scope.Tenant);
        if (call.Binding.NearCache is not { } near)
        {
            return;
        }
        if (call.Request?.GetAndRemove is not null)
        {
            near.Drop(call.Binding, call.Key);
        }
        else if (nearMs != 0 && (call.Payload ?? (call.Value is { } read ? new(read.ToArray()) : null)) is { } value)
        {
            near.Store(call.Binding, call.Key, value, call.SentAt + TimeSpan.FromMilliseconds(nearMs));
        }
        else if (call.Payload is not null)
        {
            near.Drop(call.Binding, call.Key);
        }
    }

    private void CompleteCall(PendingCall call)
    {
        if (!call.Complete() && call.Reply?.GetOrLease is { Lease.IsEmpty: false } granted)
        {
            var release = new PendingCall(call.Scope, call.Key, new() { ReleaseLease = new() { Key = call.Key, Lease = granted.Lease } });
            // Nobody awaits the reply: if the call fails, the lease expires.
            _ = release.StartAsync(_router.Options.Timeout, _router.StalePartitions, default).Preserve();
            _router.Submit(release);
        }
    }

    private PendingCall? TakeOutstanding(ulong id)
    {
        lock (_gate)
        {
            return _outstanding.Remove(id, out var call) ? call : null;
        }
    }

    /// <summary>The parser gives each field an array of its own, which needs no second copy.</summary>
    private static byte[] GetArray(ByteString field) =>
        MemoryMarshal.TryGetArray(field.Memory, out var segment) && segment.Array?.Length == field.Length ? segment.Array : field.ToByteArray();

    private static ReadOnlyMemory<byte> JoinChunks(ByteString[] parts)
    {
        var whole = new ArrayBufferWriter<byte>(parts.Sum(part => part.Length));
        foreach (var part in parts)
        {
            whole.Write(part.Span);
        }
        return whole.WrittenMemory;
    }
}
