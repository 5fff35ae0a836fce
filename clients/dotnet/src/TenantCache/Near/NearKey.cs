namespace TenantCache.Near;

/// <summary>A key in a partition. Equal <see cref="Text"/> and <see cref="Hash"/> imply an equal <see cref="NearPartition.KeyPrefix"/>, so that is not stored.</summary>
internal readonly ref struct NearKey(int hash, ReadOnlySpan<char> text)
{
    public NearKey(NearPartition partition, ReadOnlySpan<char> text)
        : this(string.GetHashCode(text) + partition.KeyPrefix, text)
    {
    }

    public int Hash { get; } = hash;

    public ReadOnlySpan<char> Text { get; } = text;
}
