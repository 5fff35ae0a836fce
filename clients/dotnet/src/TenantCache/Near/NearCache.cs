using System.Diagnostics.CodeAnalysis;
using System.Runtime.CompilerServices;
using TenantCache.Serialization;

namespace TenantCache.Near;

/// <summary>The near-cache entries of all of a client's streams, within one size budget. A hit takes no lock.</summary>
internal sealed class NearCache(long maxBytes)
{
    /// <summary>What an entry takes beside its key and value: their object headers, and its share of the table's slots.</summary>
    private const int EntryOverheadBytes = 216;

    private readonly Lock _gate = new();
    private readonly NearTable _table = new(maxBytes);

    /// <summary>Frees the entries of a closed client, whose views may still be referenced.</summary>
    public void Deallocate()
    {
        lock (_gate)
        {
            _table.Clear();
        }
    }

    public bool TryRead<T>(NearPartition partition, ReadOnlySpan<char> key, Codecs codecs, [MaybeNullWhen(false)] out T value)
    {
        value = default;
        var nearKey = new NearKey(partition, key);
        return TryFind(partition, nearKey, out var entry) && TryGetValue(nearKey, entry, codecs, out value);
    }

    /// <summary>Reads a partition whose stream has ended. The entry may be up to <paramref name="staleFor"/> past its expiry.</summary>
    public bool TryReadStale<T>(NearPartition partition, TimeSpan staleFor, string key, Codecs codecs, [MaybeNullWhen(false)] out T value)
    {
        value = default;
        var nearKey = new NearKey(partition, key);
        var entry = GetEntryOrDefault(nearKey);
        return entry.Epoch == partition.Epoch && Clock.Now < entry.Expiry + staleFor && TryGetValue(nearKey, entry, codecs, out value);
    }

    public byte[]? FindBytes(NearPartition partition, ReadOnlySpan<char> key) =>
        TryFind(partition, new(partition, key), out var entry) && entry.Type is null ? (byte[]?)entry.Value : null;

    public void Store(NearPartition partition, string key, Payload value, TimeSpan expiry)
    {
        var stored = value.SharedType is null ? value.Bytes : value.Shared;
        var entry = new NearEntry(stored, value.SharedType, expiry, partition.Epoch, ComputeWeight(key, value.Bytes.Length, value.SharedType));
        lock (_gate)
        {
            SetOrRemove(partition, new(partition, key), key, entry);
        }
    }

    /// <summary>
    /// Stores a pushed value, if the partition still has an entry for <paramref name="key"/>. Otherwise that entry was evicted, or
    /// this client dropped it: for a write with no reply, or for a token of another tenant. The pushed value may predate either.
    /// </summary>
    public void Replace(NearPartition partition, string key, byte[] bytes, TimeSpan expiry)
    {
        var nearKey = new NearKey(partition, key);
        var entry = new NearEntry(bytes, null, expiry, partition.Epoch, ComputeWeight(key, bytes.Length, null));
        lock (_gate)
        {
            if (_table.GetOrDefault(nearKey).Epoch == entry.Epoch)
            {
                SetOrRemove(partition, nearKey, key, entry);
            }
        }
    }

    public void Drop(NearPartition partition, string key)
    {
        lock (_gate)
        {
            _table.Remove(new(partition, key));
        }
    }

    /// <summary>An instance is taken to be twice the size of its bytes, as a string is.</summary>
    private static int ComputeWeight(ReadOnlySpan<char> key, int bytes, Type? decodedAs) => EntryOverheadBytes + (key.Length * sizeof(char)) + (decodedAs is null ? bytes : 2 * bytes);

    /// <summary>If <paramref name="entry"/> cannot be stored, the entry that it replaces is removed.</summary>
    private void SetOrRemove(NearPartition partition, NearKey key, string text, in NearEntry entry)
    {
        if (entry.Weight > maxBytes / 4 || partition.IsClosed)
        {
            _table.Remove(key);
        }
        else
        {
            _table.Set(key, text, entry);
        }
    }

    private bool TryFind(NearPartition partition, NearKey key, out NearEntry entry)
    {
        partition.Lease.MarkUsed();
        // The lease is checked first, because it covers only the drops that were applied before it came.
        var now = Clock.Now;
        if (!partition.Lease.IsValidAt(now))
        {
            entry = default;
            return false;
        }
        if (!_table.TryReadOptimistically(key, out entry))
        {
            entry = GetEntryOrDefault(key);
        }
        return now < entry.Expiry && entry.Epoch == partition.Epoch && !partition.IsClosed;
    }

    private NearEntry GetEntryOrDefault(NearKey key)
    {
        lock (_gate)
        {
            return _table.GetOrDefault(key);
        }
    }

    /// <summary>Returns false if the entry holds an instance of another type.</summary>
    [MethodImpl(MethodImplOptions.AggressiveInlining)]
    private bool TryGetValue<T>(NearKey key, in NearEntry entry, Codecs codecs, [MaybeNullWhen(false)] out T value)
    {
        if (ReferenceEquals(entry.Type, typeof(T)))
        {
            var instance = entry.Value;
            value = typeof(T).IsValueType ? (T)instance! : Unsafe.As<object?, T>(ref instance);
            return true;
        }
        value = entry.Type is null ? Decode(key, entry, codecs.GetCodec<T>()) : default;
        return entry.Type is null;
    }

    /// <summary>If callers can share the instance, it takes the place of its bytes, unless those have gone meanwhile.</summary>
    private T Decode<T>(NearKey key, NearEntry entry, Codec<T> codec)
    {
        var bytes = (byte[])entry.Value!;
        var value = codec.Decode(bytes);
        if (codec.IsShareable)
        {
            lock (_gate)
            {
                if (_table.GetOrDefault(key) == entry)
                {
                    _table.Set(key, null, entry with { Value = value, Type = typeof(T), Weight = ComputeWeight(key.Text, bytes.Length, typeof(T)) });
                }
            }
        }
        return value;
    }
}
