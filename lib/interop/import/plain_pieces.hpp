// Where the bytes of a Source lie unchanged in files. The read pipeline can then fetch them,
// without a call of the Source.
#pragma once

#include "dscheckpoint/save.hpp"

namespace dscheckpoint::interop {

class Archive;
class SourceFile;

// A range of a file that holds a tensor's bytes unchanged: all the requested bytes, or with `box`
// the row-major bytes of that part of the tensor.
struct PlainPiece {
  const SourceFile* file = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
  std::optional<Box> box = std::nullopt;
  const Archive* archive = nullptr; // set if the range lies in a zip entry that has a CRC
  std::size_t entry = 0;
};

class FileBackedSource : public Source {
public:
  // Returns an empty list if the bytes have to be decoded or gathered.
  [[nodiscard]] virtual std::vector<PlainPiece> plain_pieces(std::uint64_t offset,
                                                             std::uint64_t size_bytes) const = 0;
};

inline std::vector<PlainPiece> plain_pieces_of(const Data& data) {
  const auto* source = dynamic_cast<const FileBackedSource*>(data.source());
  if (source == nullptr) return {};
  return source->plain_pieces(data.source_offset(), data.size_bytes());
}

} // namespace dscheckpoint::interop
