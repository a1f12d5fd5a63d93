#include "app/json_fields.hpp"

namespace dscheckpoint::cli {
namespace {

void whole_or_null(json::Writer& out, std::optional<std::uint64_t> value) {
  value ? out.whole(*value) : out.null();
}

} // namespace

void string_or_null(json::Writer& out, const std::string& value) {
  value.empty() ? out.null() : out.string(value);
}

void write_json(json::Writer& out, const Fault& fault) {
  out.begin_object();
  out.key("kind").string(to_string(fault.kind));
  out.key("message").string(fault.describe());
  out.key("cause").string(fault.cause);
  string_or_null(out.key("operation"), fault.operation);
  string_or_null(out.key("path"), fault.path);
  whole_or_null(out.key("offset"), fault.offset);
  whole_or_null(out.key("bytes_expected"), fault.bytes_expected);
  whole_or_null(out.key("bytes_done"), fault.bytes_done);
  out.key("os_code");
  fault.os_code == 0 ? out.null() : out.whole(static_cast<unsigned>(fault.os_code));
  out.key("tensors").strings(fault.tensors);
  out.key("files").strings(fault.files);
  string_or_null(out.key("advice"), fault.advice);
  out.end_object();
}

void write_json(json::Writer& out, std::span<const Fault> faults) {
  out.begin_array();
  for (const Fault& fault : faults) write_json(out, fault);
  out.end_array();
}

void write_json(json::Writer& out, const Statistics& statistics) {
  out.begin_object();
  out.key("backend");
  statistics.backend == Backend::automatic ? out.null() : out.string(to_string(statistics.backend));
  out.key("direct_io").boolean(statistics.direct_io);
  out.key("memory_locked").boolean(statistics.memory_locked);
  out.key("bytes_read").whole(statistics.bytes_read);
  out.key("bytes_written").whole(statistics.bytes_written);
  out.key("transfers").whole(statistics.transfers);
  out.key("short_transfers").whole(statistics.short_transfers);
  out.key("retries").whole(statistics.retries);
  out.key("fallbacks").strings(statistics.fallbacks);
  out.key("warnings").strings(statistics.warnings);
  out.end_object();
}

void write_json(json::Writer& out, const Metadata& metadata) {
  out.begin_object();
  for (const auto& [key, value] : metadata) out.key(key).string(value);
  out.end_object();
}

} // namespace dscheckpoint::cli
