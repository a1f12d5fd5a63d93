#include "aio/sha.hpp"
#include "base/failure.hpp"

#include <windows.h>

#include <bcrypt.h>

#include <memory>

namespace dscheckpoint::aio {
namespace {

// Returns Windows's name for the algorithm, and the size of its hash in bytes.
std::pair<const wchar_t*, std::size_t> describe_hash(Sha kind) {
  switch (kind) {
  case Sha::md5: return {BCRYPT_MD5_ALGORITHM, 16};
  case Sha::sha1: return {BCRYPT_SHA1_ALGORITHM, 20};
  case Sha::sha256: break;
  }
  return {BCRYPT_SHA256_ALGORITHM, 32};
}

} // namespace

bool has_sha() { return true; }

std::string sha_of(Sha kind, const std::function<void(const HashInput&)>& feed) {
  const auto checked = [](NTSTATUS status) {
    if (status < 0)
      fail(ErrorKind::io,
           text("Windows could not compute a hash ({:#x})", static_cast<ULONG>(status)));
  };
  const auto close = [](void* handle) { ::BCryptCloseAlgorithmProvider(handle, 0); };
  const auto destroy = [](void* handle) { ::BCryptDestroyHash(handle); };
  const auto [name, hash_bytes] = describe_hash(kind);
  void* made = nullptr;
  checked(::BCryptOpenAlgorithmProvider(&made, name, nullptr, 0));
  const std::unique_ptr<void, decltype(close)> algorithm(made, close);
  checked(::BCryptCreateHash(algorithm.get(), &made, nullptr, 0, nullptr, 0, 0));
  const std::unique_ptr<void, decltype(destroy)> state(made, destroy);
  feed([&](std::span<const std::byte> bytes) {
    auto* data = reinterpret_cast<UCHAR*>(const_cast<std::byte*>(bytes.data()));
    checked(::BCryptHashData(state.get(), data, static_cast<ULONG>(bytes.size()), 0));
  });
  std::string hash(hash_bytes, '\0');
  checked(::BCryptFinishHash(state.get(), reinterpret_cast<UCHAR*>(hash.data()),
                             static_cast<ULONG>(hash.size()), 0));
  return hash;
}

} // namespace dscheckpoint::aio
