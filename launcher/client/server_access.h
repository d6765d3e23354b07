#pragma once

#include <string>

namespace lockstep {

// Where a server is, and how to talk to it.
struct ServerAccess {
  std::string address;  // HOST:PORT.
  std::string api_key;  // Empty: none is sent.

  // PEM files. With either, the connection uses TLS.
  std::string ca_file;  // Vouches for a certificate, which must name the address's host.
  std::string
      pinned_certificate_file;  // Without `ca_file`: the very certificate, whatever it names.
};

}  // namespace lockstep
