namespace TenantCache.Near;

/// <summary>Bytes, or with a <paramref name="Type"/>, an instance of it. The default value means that there is no entry.</summary>
internal readonly record struct NearEntry(object? Value, Type? Type, TimeSpan Expiry, long Epoch, int Weight);

/// <summary>
/// A hash table with linear probing, which evicts rarely read entries while their weights exceed <paramref name="maxWeight"/>.
/// Only <see cref="TryReadOptimistically"/> is thread-safe. The caller holds one lock around the other methods.
/// </summary>
/// <remarks>
/// It replaces BitFaster's LRU cache, which bounds only a count, and scans every entry to evict one on request (3 ms at
/// 170,000 entries). That cache also has two objects for each entry. With one array, the benchmark's fleet has 30% more
/// calls a second, because a hit has fewer CPU cache misses and garbage collection takes half the time.
/// </remarks>
internal sealed class NearTable(long maxWeight)
{
    /// <summary>The slot count is always a power of two.</summary>
    private const int MinSlotCount = 16;
    private const int MaxReadCount = 3;

    /// <summary>Bounds the time of one eviction while every entry is being read.</summary>
    private const int MaxEvictionSampleCount = 16;

    /// <summary>The seed makes tests repeatable. String hashes differ in each process, so no key is always the one evicted.</summary>
    private readonly Random _random = new(1);
    private volatile Slot[] _slots = new Slot[MinSlotCount];
    private int _count;
    private long _weight;

    /// <summary>Takes no lock, and so can miss an entry that is being replaced or moved. It never returns a partly written one.</summary>
    public bool TryReadOptimistically(NearKey key, out NearEntry entry)
    {
        var slots = _slots;
        ref var slot = ref slots[FindIndex(slots, key, out var version)];
        var isEmpty = slot.Key is null;
        entry = slot.Entry;
        Volatile.ReadBarrier();
        if (isEmpty || !slot.IsUnchangedSince(version))
        {
            return false;
        }
        if (slot.ReadCount < MaxReadCount)
        {
            slot.ReadCount++;
        }
        return true;
    }

    /// <summary>Does not count as a read of the entry.</summary>
    public NearEntry GetOrDefault(NearKey key) => _slots[FindIndex(_slots, key, out _)].Entry;

    /// <summary>Adds or replaces an entry. A new one keeps <paramref name="text"/>, which is the key's text as a string, or a copy if that is null.</summary>
    public void Set(NearKey key, string? text, in NearEntry entry)
    {
        ref var slot = ref _slots[FindIndex(_slots, key, out _)];
        _count += slot.Key is null ? 1 : 0;
        _weight += entry.Weight - slot.Entry.Weight;
        slot.Write(slot with { Hash = key.Hash, Key = slot.Key ?? text ?? key.Text.ToString(), Entry = entry });
        while (_weight > maxWeight)
        {
            RemoveAt(SelectEvictionIndex());
        }
        if (_count > _slots.Length / 4 * 3)
        {
            Resize(_slots.Length * 2);
        }
    }

    public void Remove(NearKey key)
    {
        var index = FindIndex(_slots, key, out _);
        if (_slots[index].Key is not null)
        {
            RemoveAt(index);
        }
    }

    public void Clear() => (_slots, _count, _weight) = (new Slot[MinSlotCount], 0, 0);

    /// <summary>Returns the index of the key's slot, or else of the empty slot that it would get, and that slot's version from before it was compared.</summary>
    private static int FindIndex(Slot[] slots, NearKey key, out int version)
    {
        var mask = slots.Length - 1;
        for (var index = key.Hash & mask; ; index = (index + 1) & mask)
        {
            ref var slot = ref slots[index];
            version = Volatile.Read(ref slot.Version);
            if (slot.Key is not { } text || (slot.Hash == key.Hash && key.Text.SequenceEqual(text)))
            {
                return index;
            }
        }
    }

    /// <summary>The CLOCK algorithm, in random order: a sequential sweep would leave the far part of the array full, with long probes.</summary>
    private int SelectEvictionIndex()
    {
        for (var sampleCount = 0; ;)
        {
            var index = _random.Next(_slots.Length);
            ref var slot = ref _slots[index];
            if (slot.Key is null)
            {
                continue;
            }
            if (slot.ReadCount == 0 || ++sampleCount == MaxEvictionSampleCount)
            {
                return index;
            }
            slot.ReadCount--;
        }
    }

    /// <summary>A probe stops at an empty slot, so each later entry whose probe passes the emptied slot moves back into it.</summary>
    private void RemoveAt(int emptiedIndex)
    {
        var (slots, mask) = (_slots, _slots.Length - 1);
        _count--;
        _weight -= slots[emptiedIndex].Entry.Weight;
        for (var index = (emptiedIndex + 1) & mask; slots[index].Key is not null; index = (index + 1) & mask)
        {
            var probeLength = (index - slots[index].Hash) & mask;
            if (probeLength >= ((index - emptiedIndex) & mask))
            {
                slots[emptiedIndex].Write(slots[index]);
                emptiedIndex = index;
            }
        }
        slots[emptiedIndex].Write(default);
        if (_count < slots.Length / 4 && slots.Length > MinSlotCount)
        {
            Resize(slots.Length / 2);
        }
    }

    /// <summary>A reader may still use the previous array. Its read began before any later change, so the result is valid.</summary>
    private void Resize(int slotCount)
    {
        var resized = new Slot[slotCount];
        foreach (ref readonly var slot in _slots.AsSpan())
        {
            if (slot.Key is not null)
            {
                resized[FindIndex(resized, new(slot.Hash, slot.Key), out _)] = slot;
            }
        }
        _slots = resized;
    }

    /// <summary>64 bytes, guarded by a sequence lock: <see cref="Version"/> is odd during a write.</summary>
    private struct Slot
    {
        public int Version;
        public int Hash;

        /// <summary>Null in an empty slot.</summary>
        public string? Key;
        public NearEntry Entry;

        /// <summary>Readers change it with no synchronization, since an error only affects which entry is evicted.</summary>
        public byte ReadCount;

        public readonly bool IsUnchangedSince(int version) => int.IsEvenInteger(version) && Volatile.Read(in Version) == version;

        public void Write(in Slot source)
        {
            Version++;
            Volatile.WriteBarrier();
            (Hash, Key, Entry, ReadCount) = (source.Hash, source.Key, source.Entry, source.ReadCount);
            Volatile.Write(ref Version, Version + 1);
        }
    }
}
