// The hashes that huggingface_hub records: as the names of a cache's blobs, and in the notes that a
// download to a local folder leaves under .cache/huggingface.
#pragma once

#include "aio/sha.hpp"
#include "interop/check/file_scan.hpp"

namespace dscheckpoint::interop {
struct ForeignReport;
} // namespace dscheckpoint::interop

namespace dscheckpoint::interop::hub {

struct Record {
  std::string hash;           // in hex: SHA-256, or for a small file git's SHA-1
  bool written_since = false; // the file was modified after its download
};

std::optional<Record> find_record(aio::Context& context, const aio::Path& file);
// False if no file directly in it has one, which spares asking for each.
bool may_have_records(aio::Context& context, const aio::Path& folder);
// The blob that a link in a cache's snapshot names, which may be missing.
std::optional<aio::Path> blob_behind(aio::Context& context, const aio::Path& link);

// Hashes the `size_bytes` that `feed` gives, and returns a fault, without a path, if that is not
// the recorded hash. A build without OpenSSL only warns.
std::optional<Fault> compare_record(aio::Context& context, const Record& record,
                                    std::uint64_t size_bytes,
                                    const std::function<void(const aio::HashInput&)>& feed);
// The same for verify, which reads from storage and adds to a report.
void check_record(aio::Context& context, FileScan& scan, const Record& record,
                  ForeignReport& report);

} // namespace dscheckpoint::interop::hub
