using System.Net;
using System.Net.Security;
using System.Net.Sockets;
using System.Security.Cryptography.X509Certificates;
using Grpc.Core;
using Grpc.Net.Client;
using TenantCache.Routing;

namespace TenantCache.Streaming;

/// <summary>Makes calls through <paramref name="Invoker"/>, until the connection that <paramref name="Owner"/> holds is disposed.</summary>
internal readonly record struct CallChannel(CallInvoker Invoker, IDisposable Owner) : IDisposable
{
    public void Dispose() => Owner.Dispose();
}

/// <summary>
/// Each stream has a channel of its own. So it never inherits a dead connection or a back-off, is balanced anew, and
/// sees certificates that were replaced.
/// </summary>
internal static class Channels
{
    /// <summary>The least that the handler accepts.</summary>
    private static readonly TimeSpan MinPingInterval = TimeSpan.FromSeconds(1);

    public static CallChannel Open(TenantCacheClientOptions options, ReplicaEndpoint endpoint) => Open(options, endpoint, CreateHandler(options, endpoint));

    /// <summary>For a call with no deadline and no pings of its own, which would wait for ever on a silent replica.</summary>
    public static CallChannel OpenWithKeepAlive(TenantCacheClientOptions options, ReplicaEndpoint endpoint, Action onConnected)
    {
        var handler = CreateHandler(options, endpoint);
        handler.KeepAlivePingDelay = handler.KeepAlivePingTimeout = options.Timeout > MinPingInterval ? options.Timeout : MinPingInterval;
        handler.PlaintextStreamFilter = (context, _) =>
        {
            onConnected();
            return new(context.PlaintextStream);
        };
        return Open(options, endpoint, handler);
    }

    private static SocketsHttpHandler CreateHandler(TenantCacheClientOptions options, ReplicaEndpoint endpoint) => new()
    {
        UseProxy = false,
        ConnectCallback = (_, cancellationToken) => ConnectAsync(endpoint.SocketAddress, cancellationToken),
        ConnectTimeout = options.Timeout,
        InitialHttp2StreamWindowSize = 4 << 20,
        SslOptions = CreateTlsOptions(options),
    };

    private static CallChannel Open(TenantCacheClientOptions options, ReplicaEndpoint endpoint, SocketsHttpHandler handler)
    {
        if (options.Transport is { } transport)
        {
            return new(transport, handler);
        }
        var channel = GrpcChannel.ForAddress(endpoint.Authority, new() { HttpHandler = handler, DisposeHttpClient = true, ThrowOperationCanceledOnCancellation = true });
        return new(channel.CreateCallInvoker(), channel);
    }

    private static SslClientAuthenticationOptions CreateTlsOptions(TenantCacheClientOptions options)
    {
        var tls = new SslClientAuthenticationOptions();
        if (options.CaFile is not null)
        {
            tls.CertificateChainPolicy = new() { TrustMode = X509ChainTrustMode.CustomRootTrust, RevocationMode = X509RevocationMode.NoCheck };
            tls.CertificateChainPolicy.CustomTrustStore.ImportFromPemFile(options.CaFile);
        }
        if (options.CertFile is not null)
        {
            var chain = new X509Certificate2Collection();
            chain.ImportFromPemFile(options.CertFile);
            using var leaf = X509Certificate2.CreateFromPemFile(options.CertFile, options.KeyFile);
            // Windows cannot use a key that was read from PEM until it has been through PKCS #12.
            var usable = X509CertificateLoader.LoadPkcs12(leaf.Export(X509ContentType.Pkcs12), null);
            tls.ClientCertificateContext = SslStreamCertificateContext.Create(usable, chain, offline: true);
        }
        return tls;
    }

    private static async ValueTask<Stream> ConnectAsync(EndPoint endpoint, CancellationToken cancellationToken)
    {
        var socket = endpoint is UnixDomainSocketEndPoint
            ? new Socket(AddressFamily.Unix, SocketType.Stream, ProtocolType.Unspecified)
            : new Socket(SocketType.Stream, ProtocolType.Tcp) { NoDelay = true };
        try
        {
            await socket.ConnectAsync(endpoint, cancellationToken).ConfigureAwait(false);
            return new NetworkStream(socket, ownsSocket: true);
        }
        catch
        {
            socket.Dispose();
            throw;
        }
    }
}
