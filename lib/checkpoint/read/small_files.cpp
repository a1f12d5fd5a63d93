#include "checkpoint/read/small_files.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "format/checksum.hpp"
#include "format/sealed.hpp"

namespace dscheckpoint::checkpoint {

std::string read_small_file(aio::Context& context, const store::Stored& stored,
                            const FileInfo& file, store::ReadHints hints) {
  context.poll();
  try {
    const auto object = open_recorded_sealed(context, stored, format::whole_part(file), hints);
    std::string content = object->read_start(file.size_bytes);
    if (format::checksum(bytes_of(content)) == file.checksum) return content;
    check_not_replaced(context, stored);
    Fault fault = damage_in(object->path(), "checksum mismatch");
    fault.offset = 0;
    fault.bytes_expected = file.size_bytes;
    throw Error(std::move(fault));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged) throw;
    Fault fault = error.fault();
    fault.files.push_back(file.path);
    throw Error(std::move(fault));
  }
}

} // namespace dscheckpoint::checkpoint
