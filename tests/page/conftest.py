from tests.page import browsing

browser = browsing.browser
