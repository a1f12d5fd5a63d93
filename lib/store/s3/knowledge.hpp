// What a process has learnt about one bucket and its server. It outlasts each operation.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

namespace dscheckpoint::store::s3 {

// How damage to an upload is caught. A body is not signed, and may travel without TLS. The values
// are in the order in which they are tried, which starts with the cheapest.
enum class UploadCheck {
  try_crc32, // the next put carries a wrong CRC-32, to see whether the server refuses it
  try_md5,   // the same with Content-MD5
  compare,   // the server checks neither: the ETag must be the MD5, or else the bytes are read back
  md5,
  crc32,
};

// How the If-Match of a put must spell an ETag. Ceph 16 refuses the quotes that HTTP requires.
enum class EtagSpelling { unknown, quoted, bare };

// Threads may share it.
struct Knowledge {
  std::mutex mutex;
  std::string region; // guarded by `mutex`; empty unless the server has named one
  std::atomic<UploadCheck> upload_check{UploadCheck::try_crc32};
  std::atomic<EtagSpelling> etag_spelling{EtagSpelling::unknown};
};

} // namespace dscheckpoint::store::s3
