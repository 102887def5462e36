"""What the server and the device share: messages, sampling, noise, prompt lookup and model interfaces. No I/O."""
